"""The real schedulers of tests/testbed, and this machine, as their administrators see them."""

import errno
import fcntl
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from textwrap import dedent
from unittest import mock
from uuid import uuid4

import psutil
import psycopg

from asyncrunner import Config
from tests.support.helpers import hold_memory, wait_for, write

ROOT = Path(__file__).parents[2]
# These can be given to make. Runs with different numbers have their own folders and ports, so they can overlap.
SLURM_VERSION = os.environ.get("SLURM") or "24.11"
CLIENT = os.environ.get("CLIENT") or "asyncssh"
LOGIN_SHELL = os.environ.get("LOGIN_SHELL") or "bash"
NUMBER = int(os.environ.get("TESTBED_NUMBER") or 0)

DEBIAN_WITH_SLURM = {"22.05": "bookworm", "24.11": "trixie", "26.05": "forky"}
# Apart from test beds that someone has started by hand.
SETTINGS = {
    "TESTBED_DIR": f"/var/tmp/asyncrunner-tests{NUMBER or ''}",
    "TESTBED_SLURM_SUITE": DEBIAN_WITH_SLURM[SLURM_VERSION],
    "TESTBED_SLURM_BASE_PORT": str(16840 + 100 * NUMBER),
    "TESTBED_SLURM_SHELL": LOGIN_SHELL,
    "TESTBED_HTCONDOR_PORT": str(19638 + 100 * NUMBER),
    "TESTBED_KUBERNETES_PORT": str(16473 + 100 * NUMBER),
    "TESTBED_POSTGRES_PORT": str(15442 + 100 * NUMBER),
}
HTCONDOR_SSH_PORT = 19639 + 100 * NUMBER


def can_run():
    return os.path.exists("/sys/fs/cgroup/memory/memory.limit_in_bytes")  # Linux with cgroup v1


def _run(*command, env, **options):
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return result.stdout


class Bed:
    name = None
    settings = SETTINGS
    folder = None  # one for each test, which its jobs can use too
    hog = staticmethod(hold_memory)
    short_walltime = "2s"
    impatient = None  # settings with which an outage shows soon

    def testbed(self, *words):
        return _run(ROOT / "tests/testbed" / self.name, *words, env=self.settings)

    @contextmanager
    def running(self):
        """A second run of the tests or benchmarks waits its turn, or it would stop this one's cluster."""
        with open(f"{self.settings['TESTBED_DIR']}-{self.name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                self.start()
                yield self
            finally:
                self.stop()

    def start(self):
        self.testbed("down")
        self.testbed("up")
        self.env = dict(shlex.split(line)[1].split("=", 1) for line in self.testbed("env").splitlines())

    def stop(self):
        self.testbed("down")

    @contextmanager
    def outage(self):
        try:
            self.testbed("stop")
            yield
        finally:
            self.testbed("up")

    def begin_test(self):
        self.folder = Path(self.workdir, uuid4().hex[:8])
        self.folder.mkdir()
        self.folder.chmod(0o777)

    def admin(self, *command, **options):
        return _run(*command, env=self.env, **options)

    def provide_bash(self):
        """To the jobs of this test."""

    def destination(self, **given):
        return given

    def config(self, backend=None, **destination):
        backends = {"hpc": self.backend(**backend or {})}
        return Config(backends=backends, destinations={"d": self.destination(**destination)})


class Local(Bed):
    refused = {"limits": {"memory": "1M"}}

    def begin_test(self):
        self.folder = Path.cwd()

    def end_test(self):
        for process in self.jobs():
            process.kill()

    def backend(self, **changes):
        return {"type": "local", "max_active": 20} | changes

    def jobs(self):
        """Supervisors."""
        lines = ((p, " ".join(p.info["cmdline"] or ())) for p in psutil.process_iter(["cmdline"]))
        return [process for process, line in lines if str(self.folder) in line and "supervisor.py" in line]

    def cancel(self, external_id):
        terminate_shell_of(external_id)

    @contextmanager
    def outage(self):
        """The workdir gives errors, as when its file server is down."""

        def fail(*arguments):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

        with mock.patch("asyncrunner.backends.supervised.queue_files.in_a_thread", fail):
            yield


def terminate_shell_of(external_id):
    """The one that stays above a supervised attempt."""
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("ASYNCRUNNER_SCHEDULER_ID") == external_id:
            return os.kill(os.getsid(process.pid), signal.SIGTERM)
    raise AssertionError(f"{external_id} does not run")


class Bundled:
    """Another bed, whose jobs go in bundles."""

    short_walltime = "2s"
    cancel = staticmethod(terminate_shell_of)
    hog = staticmethod(hold_memory)
    config = Bed.config

    def __init__(self, bed):
        self._bed, self.name = bed, f"bundles on {bed.name}"
        self.refused = bed.refused | {"bundle": True}

    def __getattr__(self, name):
        return getattr(self._bed, name)

    def destination(self, **given):
        return {"bundle": {"cores": 8, "memory": "2G", "walltime": "10m"}} | given


class Slurm(Bed):
    name = "slurm"
    short_walltime = "1m"
    refused = {"params": {"partition": "nowhere"}}

    def start(self):
        super().start()
        self.conf, self.workdir = Path(self.env["SLURM_CONF"]), self.env["TESTBED_SLURM_WORKDIR"]
        self.env["PATH"] = f"{self.env['TESTBED_SLURM_BIN']}:{os.environ['PATH']}"
        names = ("host", "port", "user", "key", "known_hosts")
        self.ssh = {name: self.env[f"TESTBED_SLURM_{name.upper()}"] for name in names} | {"client": CLIENT}

    @property
    def client_env(self):
        """With which Slurm's commands work on this machine, and not only over SSH."""
        return {name: self.env[name] for name in ("SLURM_CONF", "PATH")}

    @property
    def saved_jobs(self):
        """The file from which a controller that starts learns of its jobs."""
        return Path(re.search("StateSaveLocation=(.*)", self.conf.read_text())[1], "job_state")

    def end_test(self):
        for user in (self.ssh["user"], "root"):
            self.admin("scancel", f"--user={user}")

    def backend(self, **changes):
        return {"type": "slurm", "ssh": self.ssh, "workdir": str(self.folder / "jobs"), "poll": "500ms"} | changes

    def jobs(self):
        return self.admin("squeue", "-h").splitlines()

    def cancel(self, external_id):
        self.admin("scancel", external_id)

    def outage(self):
        return self.stopped("slurmctld")

    @contextmanager
    def stopped(self, *daemons):
        try:
            for daemon in daemons:
                self.testbed("stop", daemon)
            yield
        finally:
            self.testbed("up")

    @contextmanager
    def reconfigured(self, old, new):
        original = self.conf.read_text()
        assert original.count(old) == 1
        try:
            with self.stopped("slurmd", "slurmctld"):
                self.conf.write_text(original.replace(old, new))
            yield
        finally:
            with self.stopped("slurmd", "slurmctld"):
                self.conf.write_text(original)


class SecondSlurm(Slurm):
    """So that a long test need not wait for the first."""

    settings = SETTINGS | {
        "TESTBED_DIR": f"{SETTINGS['TESTBED_DIR']}-2",
        "TESTBED_SLURM_BASE_PORT": str(16850 + 100 * NUMBER),
    }


class SlurmSite(Slurm):
    """With what real sites have: three nodes, preemption, QOS limits, a filter, a prolog, and Slurm's own defaults."""

    FILTER = """
        function slurm_job_submit(job)
            if job.comment ~= "no hours" then return slurm.SUCCESS end
            slurm.log_user("your project has no hours left")
            return 2050  -- ESLURM_ACCOUNTING_POLICY
        end
        function slurm_job_modify(change, job, partitions, uid)
            if job.comment ~= "frozen" or uid == 0 then return slurm.SUCCESS end
            slurm.log_user("jobs cannot be changed here")
            return 2002  -- ESLURM_ACCESS_DENIED
        end
    """
    POLICIES = """
        AccountingStorageEnforce=associations,limits,qos
        JobSubmitPlugins=lua
        Prolog=/etc/slurm/prolog
        PreemptType=preempt/partition_prio
        PreemptMode=REQUEUE
        PartitionName=grace Nodes=node1 PriorityTier=1 PreemptMode=CANCEL GraceTime=100 DefaultTime=60
        PartitionName=urgent Nodes=node1 PriorityTier=9 PreemptMode=OFF DefaultTime=60
        PartitionName=picky Nodes=node1 AllowQos=special
        PartitionName=private Nodes=node1 AllowAccounts=other
    """
    QOSES = {
        "special": (),
        "per_user": ("MaxTRESPerUser=mem=200",),
        "denying": ("MaxTRES=mem=200", "Flags=DenyOnLimit"),
        "closed": ("MaxSubmitJobsPerUser=0",),
    }

    def __init__(self, version=SLURM_VERSION):
        self.settings = SETTINGS | {
            "TESTBED_DIR": f"{SETTINGS['TESTBED_DIR']}-site",
            "TESTBED_SLURM_BASE_PORT": str(16860 + 100 * NUMBER),
            "TESTBED_SLURM_SUITE": DEBIAN_WITH_SLURM[version],
            "TESTBED_SLURM_NODES": "3",
        }

    def start(self):
        super().start()
        user, manage = self.ssh["user"], partial(self.admin, "sacctmgr", "--immediate")
        manage("add", "account", "lab,other,spare")
        for name, limits in self.QOSES.items():
            manage("add", "qos", name, *limits)
        manage("add", "user", user, "account=lab,spare", "defaultaccount=lab", f"qos=normal,{','.join(self.QOSES)}")
        write(self.conf.with_name("job_submit.lua"), self.FILTER)
        prolog = write(self.conf.with_name("prolog"), '#!/bin/sh\n[ ! -e "/etc/slurm/broken-$SLURMD_NODENAME" ]\n')
        os.chmod(prolog, 0o755)
        with self.stopped("slurmd", "slurmctld"):
            defaults = re.sub(r"(?m)^(MaxArraySize|MaxJobCount|EnforcePartLimits)=.*\n", "", self.conf.read_text())
            self.conf.write_text(defaults + dedent(self.POLICIES))


class Htcondor(Bed):
    """Reached through an sshd of its own."""

    name = "htcondor"
    refused = {"params": {"requirements": "not ( an expression"}}
    impatient = {"timeout": "6s"}
    _sshd = None

    def start(self):
        Slurm().testbed("install")  # for sshd
        super().start()
        self.bin, self.workdir = self.env["TESTBED_HTCONDOR_BIN"], self.env["TESTBED_HTCONDOR_WORKDIR"]
        self.env["PATH"] = f"{self.bin}:{os.environ['PATH']}"
        home, user = Path(self.workdir).parent, self.env["TESTBED_HTCONDOR_USER"]
        for key in ("host_key", "id_ed25519"):
            _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / key, env={})
        shutil.chown(home / "host_key", user)
        write(home / "known_hosts", f"[127.0.0.1]:{HTCONDOR_SSH_PORT} {(home / 'host_key.pub').read_text()}")
        options = f"ListenAddress=127.0.0.1:{HTCONDOR_SSH_PORT} HostKey={home}/host_key PidFile=none StrictModes=no "
        options += f"AuthenticationMethods=publickey AuthorizedKeysFile={home}/id_ed25519.pub DisableForwarding=yes"
        self._sshd = subprocess.Popen(
            [
                f"{self.bin}/as-condor-user",
                "/usr/sbin/sshd",
                "-D",
                "-f",
                "/dev/null",
                *(f"-o{o}" for o in options.split()),
            ]
        )
        wait_for(self._is_listening)
        self.ssh = {"host": "127.0.0.1", "port": HTCONDOR_SSH_PORT, "user": user, "client": CLIENT}
        self.ssh |= {"key": str(home / "id_ed25519"), "known_hosts": str(home / "known_hosts")}

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", HTCONDOR_SSH_PORT)) == 0

    def stop(self):
        if self._sshd:
            self._sshd.terminate()
            self._sshd.wait()
        super().stop()

    def end_test(self):
        if self.jobs():
            subprocess.run([f"{self.bin}/condor_rm", "-all"], capture_output=True, cwd="/")
            wait_for(lambda: not self.jobs())

    def admin(self, *command, **options):
        return super().admin(*command, **{"cwd": self.workdir} | options)

    def backend(self, **changes):
        ours = {"ssh": self.ssh, "setup": f"PATH={self.bin}:$PATH", "workdir": str(self.folder / "jobs")}
        return {"type": "htcondor", "poll": "200ms"} | ours | changes

    @staticmethod
    def hog(mib, seconds=2):
        return hold_memory(mib, 4 * seconds)  # memory is sampled here

    def jobs(self):
        return self.admin("condor_q", "-af:j", "JobStatus").splitlines()

    def cancel(self, external_id):
        self.admin("condor_rm", external_id)

    def schedd(self):
        master = psutil.Process(int(Path(self.workdir).with_name("run").joinpath("master.pid").read_text()))
        return next(child for child in master.children() if child.name() == "condor_schedd")

    @contextmanager
    def outage(self):
        """Frozen. Stopping it in the orderly way would evict the jobs."""
        (schedd := self.schedd()).suspend()
        try:
            yield
        finally:
            schedd.resume()

    @contextmanager
    def crashed(self):
        """The schedd is killed. Its master is frozen meanwhile, or it would start it again at once."""
        (master := (schedd := self.schedd()).parent()).suspend()
        try:
            schedd.kill()
            yield
        finally:
            master.resume()
        while subprocess.run([f"{self.bin}/condor_q"], capture_output=True, cwd="/").returncode:
            time.sleep(1)

    @contextmanager
    def reconfigured(self, settings):
        path = Path(self.workdir).with_name("config.d") / "test"
        try:
            path.write_text(settings)
            self.admin("condor_reconfig")
            name, _, value = settings.splitlines()[0].partition(" = ")
            wait_for(
                lambda: (
                    subprocess.run(
                        ["condor_config_val", "-schedd", name],
                        env=os.environ | self.env,
                        capture_output=True,
                        text=True,
                        cwd="/",
                    ).stdout.strip()
                    == value
                )
            )
            yield
        finally:
            path.unlink()
            self.admin("condor_reconfig")


class Kubernetes(Bed):
    """Used under the Role that is shipped, through its service account."""

    name = "kubernetes"
    short_walltime = "8s"  # counted from before the container starts
    refused = {"params": {"dnsPolicy": "Nonsense"}}
    _has_bash = False  # the image has only busybox

    def start(self):
        super().start()
        self.image, self.home = self.env["TESTBED_KUBERNETES_IMAGE"], Path(self.env["KUBECONFIG"]).parent
        self.workdir = self.home / "work"
        self.workdir.mkdir()
        self.kubectl("apply", "-f", ROOT / "examples/kubernetes/role.yaml")
        self.token = self.kubectl("create", "token", "asyncrunner", "--duration=2h").strip()

    def kubectl(self, *words, **options):
        program = f"{self.env['TESTBED_KUBERNETES_BIN']}/kubectl"
        return self.admin(program, f"--cache-dir={self.home}/cache", *words, **options)

    def apply(self, **manifest):
        self.kubectl("apply", "-f", "-", input=json.dumps(manifest))

    def end_test(self):
        self._has_bash = False
        self.kubectl("delete", "jobs,pods,resourcequotas,limitranges", "--all", "--cascade=foreground")

    def kubeconfig(self, user=None, port=SETTINGS["TESTBED_KUBERNETES_PORT"]):
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{self.home}/pki/ca.crt"}
        context = {"cluster": "c", "user": "u", "namespace": self.env["TESTBED_KUBERNETES_NAMESPACE"]}
        config = {
            "current-context": "x",
            "contexts": [{"name": "x", "context": context}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user or {"token": self.token}}],
        }
        return write(f"kubeconfig-{uuid4().hex[:6]}", json.dumps(config))

    def backend(self, **changes):
        return {"type": "kubernetes", "kubeconfig": self.kubeconfig(), "image": self.image, "poll": "50ms"} | changes

    def destination(self, params=None, **given):
        shared = {
            "volumes": [{"name": "shared", "hostPath": {"path": str(self.folder)}}],
            "volume_mounts": [{"name": "shared", "mountPath": str(self.folder)}],
        }
        if self._has_bash:
            shared["volumes"].append({"name": "bash", "hostPath": {"path": "/bin/bash-static"}})
            shared["volume_mounts"].append({"name": "bash", "mountPath": "/bin/bash"})
        return given | {"params": shared | (params or {})}

    def provide_bash(self):
        self._has_bash = True

    @staticmethod
    def hog(mib, seconds=2):
        return f"memhog {mib} {seconds}"

    def jobs(self):
        return self.kubectl("get", "jobs,pods", "-o", "name").split()

    def cancel(self, external_id):
        self.kubectl("delete", "job", external_id)


class Postgres(Bed):
    """Each test gets a database of its own."""

    name = "postgres"

    def begin_test(self):
        self.url = self.new_database()

    def end_test(self):
        pass

    def new_database(self, options=""):
        name, server = f"test_{uuid4().hex[:8]}", self.env["TESTBED_POSTGRES_URL"]
        with psycopg.connect(server, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return f"{server}/{name}"

    def rows(self, query):
        with psycopg.connect(self.url) as connection:
            return connection.execute(query).fetchall()
