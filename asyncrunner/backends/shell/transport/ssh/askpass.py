"""Carries one question from ssh to the process that started it. ssh runs this as a script, by way of `askpass`."""

import json
import os
import signal
import socket
import sys
from contextlib import suppress


def main(text: str) -> None:
    kind = {"none": "notice", "confirm": "visible"}.get(os.environ.get("SSH_ASKPASS_PROMPT", ""), "secret")
    answer = None
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as link:
        link.connect(os.environ["ASYNCRUNNER_QUESTIONS"])
        link.sendall(f"{json.dumps(['visible' if '(yes/no' in text else kind, text])}\n".encode())
        answer = json.loads(link.makefile().readline())
    if answer is None:  # If we only failed, ssh would send an empty answer, and the site count a failed login.
        os.kill(os.getppid(), signal.SIGKILL)
    else:
        sys.stdout.buffer.write(os.fsencode(f"{answer}\n"))


if __name__ == "__main__":
    main(sys.argv[1])
