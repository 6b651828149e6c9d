"""Where each new process of a benchmark begins. Python runs it with -I, so PYTHONPATH and the folder play no part.

child.py (tree | installed) call FILE      runs the pickled call in FILE, and leaves its result there
child.py (tree | installed) WORD...        is the `asyncrunner` command
"""

import inspect
import pickle
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def _import_asyncrunner(source):
    # The trials always come from the tree. Last on the path, it cannot hide an installed asyncrunner.
    sys.path.insert(0 if source == "tree" else len(sys.path), str(ROOT))
    import asyncrunner

    found = Path(asyncrunner.__file__).resolve().parent
    assert (found == ROOT / "asyncrunner") == (source == "tree"), f"{found} is not the {source} asyncrunner"


def _call(file):
    import uvloop

    work, arguments = pickle.loads(file.read_bytes())
    result = uvloop.run(work(*arguments)) if inspect.iscoroutinefunction(work) else work(*arguments)
    file.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _import_asyncrunner(sys.argv.pop(1))
    if sys.argv[1] == "call":
        _call(Path(sys.argv[2]))
    else:
        from asyncrunner.cli import main

        main()
