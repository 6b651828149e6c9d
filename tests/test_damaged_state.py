"""A state that is damaged, or from a later version, is refused and left as it is."""

import asyncio
import logging
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from asyncrunner import Runner, StateError, StateFolder
from asyncrunner.cli import commands
from asyncrunner.store import migrations, schema
from tests.support.helpers import write

STATES = Path(__file__).parent / "states"
STATE = Path(".asyncrunner")
DATABASE = STATE / "state.sqlite"
PAGE = 4096


def sql(script):
    with closing(sqlite3.connect(DATABASE)) as connection:
        connection.executescript(f"PRAGMA synchronous=OFF; {script}")


def restore(number=schema.FORMAT):
    write(STATE / "runner.lock", "process 1 on elsewhere")
    sql((STATES / f"format-{number}.sql").read_text() + "PRAGMA journal_mode=WAL")


def contents():
    """SQLite's `-shm` file holds no data, and whoever reads the log builds it anew."""
    return {path: path.is_file() and path.read_bytes() for path in STATE.rglob("*") if not path.match("*-shm")}


def overwrite_page(name):
    with closing(sqlite3.connect(DATABASE)) as connection:
        [(page,)] = connection.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [name])
    with open(DATABASE, "r+b") as file:
        file.seek((page - 1) * PAGE)
        file.write(b"\xa5" * PAGE)


def crash_after(script):
    """The change is then only in the write-ahead log."""
    with closing(sqlite3.connect(DATABASE)) as connection:
        connection.executescript(script)
        shutil.copytree(STATE, "crashed")
    shutil.rmtree(STATE)
    os.rename("crashed", STATE)


def set_body(value, table="jobs", where="name = 'grown'"):
    sql(f"UPDATE {table} SET body = {value} WHERE {where}")


NEWER = "UPDATE meta SET value = '99'"
SPOILS = {
    "newer": lambda: sql(NEWER),
    "newer, after a crash": lambda: crash_after(NEWER),
    "emptied": lambda: os.truncate(DATABASE, 0),
    "emptied, after a crash": lambda: (crash_after("DELETE FROM events"), os.truncate(DATABASE, 0)),
    "deleted, after a crash": lambda: (crash_after("DELETE FROM events"), DATABASE.unlink()),
    "cut in half": lambda: os.truncate(DATABASE, DATABASE.stat().st_size // 2),
    "cut in its last page": lambda: os.truncate(DATABASE, DATABASE.stat().st_size - 100),
    "garbage": lambda: write(DATABASE, "not a database" * 1000),
    "a folder": lambda: (DATABASE.unlink(), DATABASE.mkdir()),
    "a page of events": lambda: overwrite_page("events"),
    "a page of an index": lambda: overwrite_page("statuses_by_state"),
    "a table gone": lambda: sql("DROP TABLE jobs"),
    "an ended job, cut": lambda: set_body("substr(body, 1, 40)"),
    "an ended job, of another shape": lambda: set_body("'[]'"),
    "an ended job, not UTF-8": lambda: set_body("CAST(replace(body, 'grown', x'ff') AS BLOB)"),
    "a status, cut": lambda: set_body("substr(body, 1, 40)", "statuses", "id = 1"),
    "a status gone": lambda: sql("DELETE FROM statuses WHERE id = 1"),
    "a destination gone": lambda: sql("DELETE FROM placements"),
    "a backend": lambda: set_body("x'00'", "backends", "true"),
}


@pytest.mark.parametrize("spoil", SPOILS)
async def test_it_is_refused_untouched(slurm, spoil):
    restore()
    SPOILS[spoil]()
    before = contents()
    for front_door in (Runner(slurm.config()), StateFolder()):
        with pytest.raises(StateError, match="format 99.*upgrade" if "newer" in spoil else "is damaged.*restore it"):
            async with front_door:
                pass
        assert contents() == before


async def test_a_damaged_state_of_an_earlier_format_is_not_converted():
    restore(1)
    set_body("substr(body, 1, 40)")
    before = contents()
    with pytest.raises(StateError, match="is damaged"):
        await StateFolder().__aenter__()
    assert contents() == before


@pytest.mark.parametrize("text", [b"", b"\xff\0garbage"])
async def test_a_damaged_pointer_to_postgresql_is_refused(text):
    write(STATE / "database", text)
    for front_door in (Runner, StateFolder):
        with pytest.raises(StateError, match="database is damaged"):
            await front_door().__aenter__()
    assert contents() == {STATE / "database": text}


async def test_a_crash_while_the_state_is_made_leaves_nothing_that_looks_damaged(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(migrations, "create", lambda connection: 1 / 0)
        await Runner().__aenter__()
    async with Runner() as runner:
        assert await runner.jobs() == []


LINES = {
    **{name: [] for name in ("serve", "resume", "wait", "status", "report", "migrate")},
    **{name: ["paused"] for name in ("explain", "logs", "cancel", "retry", "forget")},
    "run": ["--", "true"],
    "sbatch": ["--config", "remote.yaml", "--wrap=true"],
    "adopt": ["local", "1"],
    "login": [],
}
# `submit` needs a sidecar, and so `serve`. `rescue` needs a scheduler first, and then goes on as `run` does.
OPEN_NO_STATE = {"scan", "diagnose", "check", "import", "submit", "rescue"}


@pytest.mark.parametrize("spoil", ["newer", "a page of events", "an ended job, cut"])
def test_every_command_refuses_it(spoil, monkeypatch):
    assert LINES.keys() | OPEN_NO_STATE == commands.commands.keys()
    monkeypatch.setattr(logging.getLogger("asyncrunner"), "handlers", [])  # each command adds one
    monkeypatch.setattr("uvloop.run", asyncio.run)  # which leaves this process's signals as they were
    write("postgres.yaml", f"database: postgresql:///none?host={Path.cwd()}")
    write("remote.yaml", "backends: {hpc: {type: slurm, ssh: login.invalid}}")
    restore()
    SPOILS[spoil]()
    before = contents()
    for name, words in LINES.items():
        result = CliRunner().invoke(commands, [name, *["--config", "postgres.yaml"] * (name == "migrate"), *words])
        assert result.exit_code == 2, (name, result.output)
        assert ("upgrade asyncrunner" if spoil == "newer" else "is damaged") in result.output
        assert contents() == before


async def test_a_path_is_not_taken_for_a_uri():
    async with Runner(state="é 100%25?mode=ro#"):
        assert Path("é 100%25?mode=ro#/state.sqlite").stat().st_size
