"""python -m benchmarks [NAME] [--json]"""

import argparse
import json
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

from benchmarks import diagnosis, front_ends, htcondor, kubernetes, scale, scan, short_jobs, sidecar, sizing, slurm

BENCHMARKS = {
    "scan": scan,
    "slurm": slurm,
    "front-ends": front_ends,
    "short-jobs": short_jobs,
    "htcondor": htcondor,
    "kubernetes": kubernetes,
    "scale": scale,
    "sidecar": sidecar,
    "diagnosis": diagnosis,
    "sizing": sizing,
}
BY_DEFAULT = ("scan", "scale", "sidecar")  # those that need neither root nor an input


def machine():
    processor = platform.machine()
    with suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    names = parser.add_subparsers(dest="name")
    for name, benchmark in BENCHMARKS.items():
        benchmark.add_arguments(own := names.add_parser(name, help=benchmark.__doc__))
        own.add_argument("--json", action="store_true")
    words = sys.argv[1:]
    for line in [[name, *words] for name in BY_DEFAULT] if words in ([], ["--json"]) else [words]:
        try:
            run(parser.parse_args(line))
        except (OSError, ValueError) as error:
            parser.error(str(error))


def run(arguments):
    result = BENCHMARKS[arguments.name].measure(arguments)
    if arguments.json:
        print(json.dumps({"benchmark": arguments.name, "machine": machine(), **result}))
    else:
        print(f"{arguments.name}: {machine()}")
        BENCHMARKS[arguments.name].show(result)


main()
