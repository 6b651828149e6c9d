import asyncio
import inspect
import logging

import pytest
from hypothesis import settings

from tests.support import beds, front_ends, virtual_time
from tests.support.helpers import background_runner, stop
from tests.support.simulated_slurm import SimulatedSlurm

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs async tests: on a virtual clock if they use the simulated scheduler."""
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    (virtual_time.run if "slurm" in pyfuncitem.funcargs else asyncio.run)(test(**arguments))
    return True


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch, caplog):
    """Each test has its own folder and home, leaves no runner, and fails if the engine met an error of its own."""
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("SSH_AUTH_SOCK", "ASYNCRUNNER_URL", "ASYNCRUNNER_TOKEN", "ASYNCRUNNER_DATABASE"):
        monkeypatch.delenv(name, raising=False)
    yield
    for lock in (*tmp_path.glob("*/background.lock"), *tmp_path.glob("*/*/background.lock")):
        stop(background_runner(lock.parent))
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR and record.exc_info]


@pytest.fixture
def slurm(monkeypatch):
    simulated = SimulatedSlurm()
    monkeypatch.setattr("asyncrunner.backends.shell.transport.connect", simulated.connect)
    # Each look for other processes' requests is a real query, and these tests pass hours.
    monkeypatch.setattr("asyncrunner.engine.requests.POLL_S", 2.5)
    yield simulated
    twice = [run for run, count in simulated.runs.items() if count > 1]
    assert not twice, "attempts were started twice"


def pytest_addoption(parser):
    parser.addoption(
        "--group",
        choices=("slurm", "others", "postgres", "together", "galaxy", "site", "front-ends", "ssh", "guides"),
        help="the cluster tests that need just these",
    )


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.parent.name == "clusters":
            item.add_marker(pytest.mark.cluster)
    if group := config.getoption("group"):
        items[:] = [item for item in items if _group_of(item) == group]


def _group_of(item):
    if item.path.name.startswith("test_ssh") and item.path.parent.name == "clusters":
        return "ssh"
    if item.path.name == "test_guides.py":  # on a Slurm in which `rescue` finds no other test's jobs
        return "guides"
    if "galaxy" in item.fixturenames:
        return "galaxy"
    if "installed" in item.fixturenames:
        return "front-ends"
    if "site_bed" in item.fixturenames:
        return "site"
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    parameters = [each.removeprefix("bundles_on_") for each in parameters if isinstance(each, str)]
    needs = {
        name for name in ("cluster", "pool", "kube", "postgres") if name in item.fixturenames or name in parameters
    }
    if "cluster" in needs:
        return "slurm" if len(needs) == 1 else "together"
    return "postgres" if "postgres" in needs or "postgresql" in parameters else "others"


def _started(bed):
    if not beds.can_run():
        pytest.skip(f"!!! REAL {bed.name.upper()} WAS NOT TESTED: this machine lacks Linux with cgroup v1 !!!")
    with bed.running():
        yield bed


def _used(bed):
    bed.begin_test()
    yield bed
    bed.end_test()


@pytest.fixture(scope="session")
def slurm_bed():
    yield from _started(beds.Slurm())


@pytest.fixture
def second_cluster():
    for bed in _started(beds.SecondSlurm()):
        yield from _used(bed)


@pytest.fixture(scope="module")
def site_bed(request):
    """A test can name its version of Slurm by indirect parametrisation."""
    yield from _started(beds.SlurmSite(getattr(request, "param", beds.SLURM_VERSION)))


@pytest.fixture
def slurm_site(site_bed):
    yield from _used(site_bed)


@pytest.fixture(scope="session")
def htcondor_bed():
    yield from _started(beds.Htcondor())


@pytest.fixture(scope="session")
def kubernetes_bed():
    yield from _started(beds.Kubernetes())


@pytest.fixture
def machine():
    yield from _used(beds.Local())


@pytest.fixture
def cluster(slurm_bed):
    """The real Slurm."""
    yield from _used(slurm_bed)


@pytest.fixture
def pool(htcondor_bed):
    """The real HTCondor."""
    yield from _used(htcondor_bed)


@pytest.fixture
def bundles_on_cluster(cluster):
    return beds.Bundled(cluster)


@pytest.fixture
def bundles_on_pool(pool):
    return beds.Bundled(pool)


@pytest.fixture
def kube(kubernetes_bed):
    yield from _used(kubernetes_bed)


@pytest.fixture(scope="session")
def installed():
    """The `bin` of an environment with our wheel, Snakemake and submitit."""
    return front_ends.install()


@pytest.fixture(scope="session")
def postgres_bed():
    yield from _started(beds.Postgres())


@pytest.fixture
def postgres(postgres_bed):
    yield from _used(postgres_bed)


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.cluster)])
def either_database(request, monkeypatch):
    """Runners without a `database` of their own use it."""
    url = request.getfixturevalue("postgres").url if request.param == "postgresql" else None
    if url:
        monkeypatch.setenv("ASYNCRUNNER_DATABASE", url)
    return url
