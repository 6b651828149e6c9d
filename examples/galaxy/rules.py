"""Galaxy's rule functions, with only the import changed: 1, 1.5 and 2 times the memory, and then the job fails."""

from asyncrunner.galaxy import JobDestination


def condor(memory_mb, then=None):
    destination = JobDestination(id="condor", runner="condor", params={"request_memory": f"{memory_mb}M"})
    if then:
        destination.resubmit = [{"condition": "any_failure and attempt <= 3", "environment": then}]
    return destination


def first(app, tool_id, base_mb):
    return condor(base_mb, then="second")


def second(app, tool_id, base_mb):
    return condor(base_mb * 1.5, then="third")


def third(app, tool_id, base_mb):
    return condor(base_mb * 2)
