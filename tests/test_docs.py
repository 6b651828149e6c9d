"""The manual's examples work, and its links lead somewhere."""

import ast
import inspect
import os
import re
import subprocess
import textwrap

import pytest

from asyncrunner import Config, Job, check_config, dry_run, load_jobs
from asyncrunner.config.text_file import TextFile
from asyncrunner.config.yaml_file import read_yaml
from asyncrunner.sidecar.access import open_port
from tests.support.beds import ROOT
from tests.support.doors import served
from tests.support.helpers import COMMAND, write

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TOKEN = "a-token-for-the-examples"


def blocks(language):
    return [
        pytest.param(textwrap.dedent(text), id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(re.findall(rf"```{language}(?: file=\S+)?\n(.*?) *```", page.read_text(), re.S))
    ]


@pytest.mark.parametrize("text", [*blocks("yaml"), (ROOT / "examples/wmagent-tier0.yaml").read_text()])
async def test_yaml_loads(text):
    write("site_rules.py", "def route(): pass")
    value = read_yaml(TextFile(path := write("example.yaml", text)))
    if isinstance(value, list) and "command" in value[0]:
        assert load_jobs(path)
    elif isinstance(value, list) or "resubmit" in value:
        Config(destinations={"d": {"resubmit": value} if isinstance(value, list) else value, "large": {}})
    else:
        assert (await check_config(path)).problems == []


@pytest.mark.parametrize("text", [each for each in blocks("python") if "def route" in each.values[0]])
async def test_resolvers_answer(text):
    exec(text, names := {})
    params = {"start_mb": 1024} if "start_mb" in text else {}
    destinations = {"routed": {"resolver": names["route"], "params": params}, "large": {"memory": "64G"}}
    config = Config(backends={"hpc": {"type": "slurm"}}, destinations=destinations, default="routed")
    record = await dry_run(Job(command="true", user="user@example.org"), ["memory"], config)
    assert record.state == "succeeded"
    assert record.attempts[1].memory_mb > record.attempts[0].memory_mb


@pytest.mark.parametrize("text", [each for each in blocks("python") if "def route" not in each.values[0]])
async def test_programs_run(text, monkeypatch):
    """Against this machine, with a `bwa` that does nothing."""
    os.chmod(write("bin/bwa", "#!/bin/sh\n"), 0o700)
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{os.environ['PATH']}")
    write("asyncrunner.yaml", "")
    if "asyncio.run" in text:
        assert subprocess.check_output([COMMAND[0], "-c", text], text=True) == "succeeded 0\n"
        return
    if "async" not in text.replace("asyncrunner", ""):
        printed = subprocess.check_output([COMMAND[0], "-c", text], text=True)
        assert printed == ("[1024, 9]\n" if "submitit" in text else f"{[0.0, 0.25, 1.0]}\n")
        return
    async with served(None, "sidecar", open_port("127.0.0.1:0", TOKEN, None, None, False)) as sidecar:
        text = re.sub(r"https://[\w.:]+", sidecar.url, text).replace('"/data"', '"."')
        code = compile(text, "example", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        assert code.co_flags & inspect.CO_COROUTINE
        await eval(code, names := {"token": TOKEN})
    assert names["record"].state == "succeeded"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ex", "plain,explain"),
        ("status --only su", "plain,succeeded"),
        ("run --memo", "plain,--memory"),
        ("check a", "file,a"),
    ],
)
def test_the_shell_completes(typed, offered):
    words = {"COMP_WORDS": f"asyncrunner {typed}", "COMP_CWORD": str(len(typed.split()))}
    environment = os.environ | words | {"_ASYNCRUNNER_COMPLETE": "bash_complete"}
    assert subprocess.check_output(COMMAND, env=environment, text=True).split() == [offered]
