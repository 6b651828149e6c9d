"""What is shipped, installed as a stranger would. `make test-release` runs it."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from itertools import product
from pathlib import Path

import pytest

from tests.support.beds import ROOT

pytestmark = pytest.mark.release

# The oldest first, since the oldest libraries do not build on the newest.
PYTHONS = os.environ.get("PYTHONS", "python3.11 python3.13").split()
# But for the plug-ins, which need the programs that load them.
IMPORT_ALL = """
import asyncrunner, importlib, pathlib, re
root = pathlib.Path(asyncrunner.__file__).parent
for name in (".".join(path.relative_to(root.parent).with_suffix("").parts) for path in root.rglob("*.py")):
    if not re.search(r"__|snakemake|submitit|galaxy.(runner|follower|handover)|futures", name):
        importlib.import_module(name)
"""
CALL_A_FUNCTION = """
import asyncrunner
with asyncrunner.Executor(on="local") as pool:
    assert pool.submit(lambda number: number * 2, 21).result() == 42
"""


def run(*command, **options):
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, capture_output=True, text=True, env=clean, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """From the last commit, so that nothing that only lies in the checkout can help."""
    folder = tmp_path_factory.mktemp("release")
    run("git", "clone", "--quiet", ROOT, folder / "clone")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, folder / "clone")
    return {"sdist": next(folder.glob("*.tar.gz")), "git": f"git+file://{folder}/clone"}


def lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    return [each.replace(">=", "==") for each in (*project["dependencies"], *extras["postgres"], *extras["functions"])]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("form", "python"), [*product(["wheel", "sdist", "git"], PYTHONS), ("lower bounds", PYTHONS[0])]
)
def test_it_installs_and_runs_a_job_with_the_native_scanner(sources, form, python):
    assert shutil.which(python), f"there is no {python}; name the interpreters in PYTHONS"
    run(python, "-m", "venv", "env")
    source = sources.get(form)
    if form in ("wheel", "lower bounds"):
        run("env/bin/pip", "wheel", "--no-deps", sources["sdist"])
        source = next(Path().glob("*.whl"))
    run("env/bin/pip", "install", source, *(lower_bounds() if form == "lower bounds" else ()))
    assert "scanner: native" in run("env/bin/asyncrunner", "--version")
    command = '[ "$ASYNCRUNNER_ATTEMPT" = 2 ] || { echo std::bad_alloc >&2; exit 1; }'
    run("env/bin/asyncrunner", "run", "--name", "j", "--memory", "100M", "--", command)
    attempts = json.loads(run("env/bin/asyncrunner", "explain", "--json", "j"))["attempts"]
    assert [(each["cause"], each["memory_mb"]) for each in attempts] == [("memory", 100), (None, 200)]
    [package] = Path("env").glob("lib/*/site-packages/asyncrunner")
    assert all((package / name).exists() for name in ("py.typed", "sidecar/dashboard/index.html", "galaxy/runner.py"))
    assert os.access(package / "backends/shell/transport/ssh/askpass", os.X_OK)
    run("env/bin/python", "-c", IMPORT_ALL)
    if form == "lower bounds":
        run("env/bin/python", "-c", CALL_A_FUNCTION)
        run("env/bin/asyncrunner", "run", "--detach", "--name", "k", "--", "sleep 2")  # aiohttp, at both ends
        run("env/bin/asyncrunner", "wait", "k")
