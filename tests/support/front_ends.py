"""An environment outside the checkout, with our wheel beside Snakemake and submitit, that a cluster's user can run."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.beds import ROOT, SETTINGS

HOME = Path(f"{SETTINGS['TESTBED_DIR']}-front-ends")
PYTHON = "/usr/bin/python3"  # the tests' own may be in root's home
PACKAGES = ["snakemake==9.27.2", "submitit==1.5.4", "cloudpickle", "pytest"]
_SOURCES = ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", "_scan", "asyncrunner")
_SOURCES += ("snakemake_executor_plugin_asyncrunner",)


def install(peer=None):
    """The environment is kept between runs, and the wheel is built anew. With a `peer` package, it is another."""
    home, more = (HOME.with_name(f"{HOME.name}-{peer}"), [peer]) if peer else (HOME, [])
    uv = [HOME.with_name(f"{HOME.name}-uv") / "bin/uv", "--quiet"]
    if not uv[0].exists():  # pip would take minutes
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "--quiet", "--target", uv[0].parents[1], "uv"], check=True
        )
    subprocess.run([*uv, "venv", "--allow-existing", "--python", PYTHON, home], check=True, umask=0o022)
    pip = [*uv, "pip", "install", "--python", home / "bin/python", "--compile-bytecode", "--link-mode=copy"]
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    subprocess.run([*pip, *PACKAGES, *ours, *more], check=True, umask=0o022)
    with TemporaryDirectory() as copy:
        for name in _SOURCES:
            subprocess.run(["cp", "-r", ROOT / name, copy], check=True)
        subprocess.run([*pip, "--reinstall", "--no-deps", copy], check=True, umask=0o022, cwd="/")
    return home / "bin"


def environment(**more):
    """Nothing in it leads to the checkout."""
    usual = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return usual | {"HOME": os.getcwd()} | more
