"""Stand-ins for Slurm's commands, for sizes that the real one cannot hold here. They print what Slurm 22.05 prints.

They are processes of their own, found on PATH, so asyncrunner runs as shipped and none of their work counts as its own.
"""

import json
import os
import re
import sys
import time

COMMANDS = ("sbatch", "squeue", "sacct", "scontrol", "scancel")
ENDS = {"COMPLETED": (0, "0:0"), "OUT_OF_MEMORY": (253, "0:125"), "FAILED": (256, "1:0"), "CANCELLED": (15, "0:15")}
ERRORS = ("qc: cannot open in/{}.fq.gz: No such file", "gzip: unexpected end of file", "KeyError: 'sample {}'")
NEWER_FIELDS = "N/A|lab|normal|"  # PreemptTime, Account and QOS, for which release 0.1.0 does not ask
CPU_FIELD = "01:23.456|"  # nor for this


def install(folder, mode):
    """Returns the backend's settings. `mode` is `run` for ever, `end` at once with a tenth failing once, or `fail`."""
    for name in ("bin", "batches", "queue", "accounts"):
        os.makedirs(f"{folder}/{name}")
    for command in COMMANDS:
        with open(path := f"{folder}/bin/{command}", "w") as file:
            print(f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "{folder}" {mode} {command} "$@"', file=file)
        os.chmod(path, 0o700)
    return {"type": "slurm", "setup": f'PATH="{folder}/bin:$PATH"', "workdir": f"{folder}/jobs", "max_active": 10**7}


def batches(folder):
    """Those that have been released."""
    return [_read(folder, job_id) for job_id in os.listdir(f"{folder}/queue") if job_id.isdecimal()]


def show(folder, batch, state_of):
    """Puts each of the batch's tasks into a state, in the queue and in accounting."""
    now, queue, accounts = int(time.time()), [], []
    job_id, where, tres = batch["id"], f"{batch['chdir']}|{batch['job-name']}", f"cpu=1,mem={batch['mem']},node=1"
    for index in range(batch["size"]):
        state, task = state_of(index), index if batch["size"] > 1 else "N/A"
        status, code = ENDS.get(state, (0, "0:0"))
        times, label = (
            f"{batch['start']}|{batch['start'] + 3600 if state == 'RUNNING' else now}",
            f"{job_id}_{index}" if batch["size"] > 1 else job_id,
        )
        queue.append(
            f"{job_id}|{task}|{state}|{status}|0|0|0|{times}|1:00:00|{tres}|1|main|node{index % 500}|"
            f"{NEWER_FIELDS}None|{where}\n"
        )
        accounts.append(
            f"{label}|{state}|{code}|{times}|60|{tres}||{CPU_FIELD}node{index % 500}|{where}\n"
            f"{label}.batch|{state}|{code}|{times}||{tres}|{(700 + index % 300) << 20}|"
            f"{CPU_FIELD}node{index % 500}||batch\n"
        )
    for name, lines in (("accounts", accounts), ("queue", queue)):
        with open(draft := f"{folder}/{name}/{job_id}.new", "w") as file:
            file.writelines(lines)
        os.replace(draft, f"{folder}/{name}/{job_id}")


def _read(folder, job_id):
    with open(f"{folder}/batches/{job_id}") as file:
        return json.load(file)


def _sbatch(folder, words):
    batch = dict(word[2:].partition("=")[::2] for word in words[:-1])
    batch |= {"id": str(time.monotonic_ns() // 1000), "size": int(batch.get("array", "0-0")[2:]) + 1}
    batch["start"] = int(time.time()) - 100
    with open(f"{folder}/batches/{batch['id']}", "x") as file:
        json.dump(batch, file)
    print(batch["id"])


def _release(folder, mode, job_id):
    batch = _read(folder, job_id)
    if mode == "fail":
        for index in range(batch["size"]):
            with open(f"{batch['chdir']}/{index}.err", "w") as file:
                print(ERRORS[index % len(ERRORS)].format(f"{job_id}-{index}"), "Done", sep="\n", file=file)
        show(folder, batch, lambda _: "FAILED")
        return
    with open(f"{batch['chdir']}/tasks") as file:
        fails = [bool(re.search(r"_JOB='[^']*0' ASYNCRUNNER_ATTEMPT='1'", line)) for line in file]
    show(folder, batch, lambda n: "RUNNING" if mode == "run" else "OUT_OF_MEMORY" if fails[n] else "COMPLETED")


def _cancel(folder, labels):
    """A label is `12`, `12_3` or `12_[3-5,8]`."""
    chosen = {}
    for label in labels:
        job_id, _, tasks = label.partition("_")
        indices = chosen.setdefault(job_id, set())
        for span in (tasks or f"0-{_read(folder, job_id)['size']}").strip("[]").split(","):
            first, _, last = span.partition("-")
            indices.update(range(int(first), int(last or first) + 1))
    for job_id, indices in chosen.items():
        before = [line.split(b"|")[2].decode() for line in _print(folder, "queue", [job_id])]
        after = ["CANCELLED" if index in indices else state for index, state in enumerate(before)]
        show(folder, _read(folder, job_id), after.__getitem__)


def _print(folder, name, ids):
    for job_id in filter(str.isdecimal, ids):
        with open(f"{folder}/{name}/{job_id}", "rb") as file:
            yield from file


def main(folder, mode, command, *words):
    if command == "sbatch":
        _sbatch(folder, words)
    elif command == "squeue":
        queue = b"".join(_print(folder, "queue", os.listdir(f"{folder}/queue")))
        sys.stdout.buffer.write(
            queue if "PreemptTime" in " ".join(words) else queue.replace(NEWER_FIELDS.encode(), b"")
        )
    elif command == "scancel":
        _cancel(folder, [word for word in words if not word.startswith("-")])
    elif command == "sacct":
        wanted = set(words[-1].removeprefix("--jobs=").encode().split(b","))
        released = set(os.listdir(f"{folder}/accounts"))
        lines = _print(folder, "accounts", {each.partition(b"_")[0].decode() for each in wanted} & released)
        lines = lines if "TotalCPU" in " ".join(words) else (line.replace(CPU_FIELD.encode(), b"") for line in lines)
        labels = ((line.partition(b"|")[0].removesuffix(b".batch"), line) for line in lines)
        sys.stdout.buffer.writelines(
            line for label, line in labels if label in wanted or label.partition(b"_")[0] in wanted
        )
    elif "release" in words:
        _release(folder, mode, words[-1])
    elif "config" in words:
        print("MaxArraySize            = 10001")


if __name__ == "__main__":
    main(*sys.argv[1:])
