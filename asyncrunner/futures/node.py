"""Makes one call, on a node:  python call.py FUNCTION_FILE ARGUMENTS_FILE OFFSET

This file is copied to the workdir, so the node needs no asyncrunner. It must parse on Python 3.6, so that an old
interpreter can report the mismatch of versions.
"""

import json
import os
import pickle
import sys
import traceback

PYTHON = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
RETURNED, RAISED = b"returned\n", b"raised\n"


def result_file(arguments: str, offset: int, attempt: int) -> str:
    """Each attempt has its own file, so that an earlier attempt's result is never taken for the last one's."""
    return f"{arguments}-{offset}-result-{attempt}"


def main(function_file: str, arguments_file: str, offset: int) -> int:
    folder = os.path.dirname(os.path.abspath(__file__))
    path = os.path.join(folder, result_file(arguments_file, offset, int(os.environ["ASYNCRUNNER_ATTEMPT"])))
    with open(os.path.join(folder, function_file), "rb") as file:
        caller = json.loads(file.readline().decode())
        pickled_function = file.read()
    if caller["python"] != PYTHON:
        refuse(f"is {PYTHON}, and cannot run a function from {caller['python']}")
    sys.path[:1] = caller["path"]
    try:
        import cloudpickle
    except ImportError:
        refuse("cannot import cloudpickle")

    process = os.getpid()
    try:
        function = pickle.loads(pickled_function)
        del pickled_function
        with open(os.path.join(folder, arguments_file), "rb") as file:
            file.seek(offset)
            args, kwargs = pickle.load(file)
        value = function(*args, **kwargs)
        if os.getpid() == process:  # and not a child that the function has forked
            save(path, RETURNED, cloudpickle.dumps(value))
    except BaseException as error:
        if os.getpid() != process:
            raise
        trace = traceback.format_exc()
        if isinstance(error, MemoryError) and type(error) is not MemoryError:
            sys.stderr.write(trace + "MemoryError\n")  # the diagnosis looks for this word
        else:
            sys.stderr.write(trace)
        try:
            pickled_error = cloudpickle.dumps(error)
        except Exception:
            pickled_error = b""
        save(path, RAISED, json.dumps(trace).encode() + b"\n", pickled_error)
        return 1
    return 0


def refuse(problem: str) -> None:
    cure = "give Executor a `python` of the same version as yours, with cloudpickle"
    sys.exit(f"error: the Python on the node, {sys.executable}, {problem}; {cure}")


def save(path: str, *parts: bytes) -> None:
    with open(os.open(path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.writelines(parts)
    os.replace(path + ".new", path)


if __name__ == "__main__":
    arguments, sys.argv[1:] = sys.argv[1:], []  # the function may parse them
    sys.exit(main(arguments[0], arguments[1], int(arguments[2])))
