"""A Galaxy with TPV and the plug-in, and one tool, which runs a line of shell."""

import json
import os
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

from tests.support.beds import ROOT, SETTINGS
from tests.support.helpers import wait_for, write

VERSION = os.environ.get("GALAXY") or "26.1.2"  # can be given to make, as in GALAXY=25.1.3
# galaxy-app would take the newest of each, whatever its own version.
PARTS = ("app", "auth", "config", "data", "files", "job-execution", "job-metrics", "navigation", "objectstore")
PARTS += ("schema", "tool-shed-schema", "tool-util", "tool-util-models", "tours", "util", "web-framework", "web-stack")
PACKAGES = [*(f"galaxy-{part}=={VERSION}" for part in PARTS), "total-perspective-vortex==3.3.0"]
HOME = Path(f"{SETTINGS['TESTBED_DIR']}-galaxy")

TOOL = """<tool id="shell" name="shell" version="1" profile="24.0">
  <command>sh '$file' > '$out'</command>
  <configfiles><configfile name="file">$script</configfile></configfiles>
  <inputs><param name="script" type="text"><sanitizer sanitize="false"/></param></inputs>
  <outputs><data name="out" format="txt"/></outputs>
</tool>
"""


def installed_python():
    """Of an environment that is kept between runs. It has our dependencies too, which shows that they fit."""
    wanted = PACKAGES + tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    python, stamp = HOME / "bin/python", HOME / "installed.json"
    if not (stamp.exists() and json.loads(stamp.read_text()) == wanted):
        subprocess.run([sys.executable, "-m", "venv", "--clear", HOME], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "uv"], check=True)  # pip would take minutes
        subprocess.run([python, "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode", *wanted], check=True)
        stamp.write_text(json.dumps(wanted))
    return python


class Site:
    def __init__(self, folder, python):
        self.folder, self._python = folder, python
        write(folder / "shell.xml", TOOL)
        write(folder / "tool_conf.xml", f'<toolbox tool_path="{folder}"><tool file="shell.xml"/></toolbox>')

    @contextmanager
    def running(self):
        """It ends with kill -9."""
        ours, theirs = os.pipe()
        with (
            open("galaxy.log", "a") as log,
            open(ours) as self._answers,
            subprocess.Popen(
                [self._python, "-P", Path(__file__).with_name("galaxy_process.py"), self.folder],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
                pass_fds=[theirs],
                cwd=self.folder,
                env=os.environ
                | {"ANSWERS": str(theirs), "PYTHONPATH": str(ROOT), "PATH": f"{HOME}/bin:{os.environ['PATH']}"},
            ) as self._process,
        ):
            os.close(theirs)
            try:
                yield self
            finally:
                self._process.kill()

    def ask(self, order, argument):
        print(json.dumps([order, argument]), file=self._process.stdin, flush=True)
        answer = self._answers.readline()
        assert answer, Path("galaxy.log").read_text()[-5000:]
        return json.loads(answer)

    def until(self, number, *states):
        # Galaxy imports itself anew for each job's metadata, which takes minutes on a busy machine.
        wait_for(lambda: self.ask("look", number)["state"] in (*states, "ok", "error"), pause=0.3, patience=400)
        job = self.ask("look", number)
        assert job["state"] in states, job
        return job
