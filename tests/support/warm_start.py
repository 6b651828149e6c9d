"""Runs `python -m asyncrunner` in a fork of a process that has imported our libraries, and nothing of ours.

Importing them takes half of a short command's time, and the tests start hundreds. This file is also that process.
"""

import atexit
import gc
import json
import os
import runpy
import socket
import subprocess
import sys
from functools import cache
from importlib import import_module
from tempfile import TemporaryFile

LIBRARIES = ["aiohttp.web", "click", "prometheus_client", "psutil", "ruamel.yaml", "sqlalchemy.dialects.sqlite"]


def run(words):
    """As `subprocess.run`, with its output captured as text."""
    ours, theirs = socket.socketpair()
    with ours, TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        with theirs:
            socket.send_fds(_server(), [b"."], [theirs.fileno(), stdout.fileno(), stderr.fileno()])
        os.umask(umask := os.umask(0o022))
        ours.sendall(json.dumps([words, dict(os.environ), os.getcwd(), umask]).encode())
        ours.shutdown(socket.SHUT_WR)
        status = int(ours.recv(16))
        stdout.seek(0), stderr.seek(0)
        return subprocess.CompletedProcess(words, status, stdout.read(), stderr.read())


@cache
def _server():
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs)
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _serve():
    """Returns only in a process that is to be the command."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while files := socket.recv_fds(requests, 1, 3)[1]:
            if not (child := os.fork()):
                if os.fork():  # so that the next command need not wait for this one
                    os._exit(0)
                return _fork_the_command(*files)
            os.waitpid(child, 0)
            for each in files:
                os.close(each)
    sys.exit()


def _fork_the_command(link, stdout, stderr):
    with socket.socket(fileno=link) as caller, caller.makefile() as request:
        words, environment, folder, umask = json.load(request)
        if command := os.fork():
            caller.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]))
            os._exit(0)
    for number, file in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
        os.dup2(file, number)
        os.close(file)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.umask(umask)
    sys.argv[1:] = words


if __name__ == "__main__":
    for library in LIBRARIES:
        import_module(library)
    gc.freeze()
    _serve()
    runpy.run_module("asyncrunner", run_name="__main__", alter_sys=True)
