import asyncio
import subprocess
import sys
import venv
from itertools import count
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import child
from benchmarks.charts import chart
from benchmarks.harness import Version, compare, take_turns
from benchmarks.proxy import Link


def test_contenders_take_turns_after_warming_up():
    turn = count().__next__
    assert take_turns({"a": turn, "b": turn}, rounds=2, warm_up=1) == {"a": [2, 4], "b": [3, 5]}


def test_a_ratio_is_taken_within_each_round():
    rows = compare({"us": [1, 2, 10], "them": [3, 20, 30]}, "s")["rows"]
    assert rows["them"] == {"median": 20, "least": 3, "most": 30, "ratio": 3}


def test_the_release_is_never_the_working_tree(tmp_path):
    venv.create(tmp_path, symlinks=True)
    words = Version("release", tmp_path / "bin/python", "installed").command("--version")
    tempting = {"cwd": child.ROOT, "env": {"PYTHONPATH": str(child.ROOT)}, "capture_output": True, "text": True}
    assert "is not the installed asyncrunner" in subprocess.run(words, **tempting).stderr
    package = tmp_path / f"lib/python3.{sys.version_info.minor}/site-packages/asyncrunner"
    package.mkdir()
    Path(package, "__init__.py").touch()
    Path(package, "cli.py").write_text("def main(): print('the installed one')")
    assert subprocess.run(words, **tempting).stdout == "the installed one\n"


def test_a_chart_shows_names_and_medians():
    image = ElementTree.fromstring(chart({"title": "<t>", **compare({"a & b": [1.5], "c": [1200]}, "s")}))
    assert [text.text for text in image.findall(".//{*}text")][1:] == ["a & b", "1.5", "c", "1,200"]


async def test_the_slow_link_counts_round_trips():
    async def echo(reader, writer):
        while data := await reader.read(100):
            writer.write(data)
        writer.close()
        is_over.set()

    is_over = asyncio.Event()
    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        link = Link(server.sockets[0].getsockname()[1], round_trip_s=0)
        async with link.listening() as port:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            for _ in range(3):
                writer.write(b"ping\n")
                assert await reader.readline() == b"ping\n"
            assert link.round_trips == 3
            writer.close()
            await is_over.wait()
