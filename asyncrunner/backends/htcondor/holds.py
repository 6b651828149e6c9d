"""Holds for which a machine is to blame and not the job, so that the same job may well run on another."""

import re

from asyncrunner.model.outcome import Cause, Certainty

OUTPUT_NOT_SENT, INPUT_NOT_SENT, NO_INITIAL_FOLDER = 12, 13, 14
_NO_STDOUT_OR_STDERR = 7
# Hold codes for a job that could not be executed, open a standard stream, transfer files or enter its folder.
_SUBCODE_IS_ERRNO = (6, _NO_STDOUT_OR_STDERR, 8, 9, 10, OUTPUT_NOT_SENT, INPUT_NOT_SENT, NO_INITIAL_FOLDER)
_BAD_DOCKER_IMAGE = 35
_NODE_HOLDS: dict[int, Certainty] = {
    11: "certain",  # a transfer's acknowledgement was garbled
    18: "certain",  # a transfer's go-ahead was garbled
    19: "probable",  # the node's hook to prepare the job failed
    23: "certain",  # the node cannot use the user's account
    45: "probable",  # Singularity failed its test, for which the image may be to blame
}

# Linux's numbers, whatever we run on.
_ENOENT = 2
_DISK_FULL = (28, 122)  # ENOSPC, EDQUOT
_MACHINE_FAILED = (
    *(5, 19, 30, 116, 121),  # its storage: EIO, ENODEV, EROFS, ESTALE, EREMOTEIO
    *(11, 12, 23, 24),  # it is exhausted: EAGAIN, ENOMEM, ENFILE, EMFILE
    *(32, 100, 101, 103, 104, 107, 110, 111, 112, 113),  # its network: EPIPE, ENETDOWN ... EHOSTUNREACH
)
_DISK_FULL_TEXT = re.compile(r"no space left on device|disk quota exceeded", re.I)
_BY_A_PLUGIN = re.compile(r"using protocol|FILETRANSFER:")
_NODE_COULD_NOT_RECEIVE = re.compile(r"Transfer input files failure at (the )?execution point")


def machine_fault(code: int, subcode: int, text: str, is_foreign: bool) -> tuple[Cause, Certainty] | None:
    """None if the job asked for what no machine could do, such as to send a file that does not exist."""
    if code in _NODE_HOLDS:
        return "node_failure", _NODE_HOLDS[code]
    if code == _BAD_DOCKER_IMAGE or (code in _SUBCODE_IS_ERRNO and _BY_A_PLUGIN.search(text)):
        return ("disk", "certain") if _DISK_FULL_TEXT.search(text) else None  # their subcode is no errno
    if code not in _SUBCODE_IS_ERRNO:
        return None
    if subcode in _DISK_FULL:
        return "disk", "certain"
    if subcode in _MACHINE_FAILED:
        return "node_failure", "certain"
    if code == INPUT_NOT_SENT and _NODE_COULD_NOT_RECEIVE.match(text):  # into a scratch folder of its own making
        return "node_failure", "probable"
    if code in (_NO_STDOUT_OR_STDERR, NO_INITIAL_FOLDER) and subcode == _ENOENT:
        # We made our jobs' folders before submitting, so the node lacks a mount. For an adopted job we know that only
        # of the initial folder, when the access point has entered it and a node could not.
        is_known_to_exist = not is_foreign or (code == NO_INITIAL_FOLDER and text.startswith("Error from"))
        return ("node_failure", "probable") if is_known_to_exist else None
    return None
