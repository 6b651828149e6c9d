"""The plug-in on stand-ins for the Galaxy classes whose signatures differ by version."""

import runpy
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest


class JobState:
    def keep(self, wrapper, destination, folder, job_id):
        self.job_wrapper, self.job_destination, self.job_id = wrapper, destination, job_id
        names = ("job_file", "exit_code_file", "output_file", "error_file")
        vars(self).update({name: f"{folder}/{name}" for name in names})


class Until25(JobState):
    def __init__(self, files_dir=None, job_wrapper=None, job_id=None, job_file=None, job_destination=None):
        self.keep(job_wrapper, job_destination, files_dir, job_id)


class Since26(JobState):
    def __init__(self, job_wrapper, job_destination, *, files_dir=None, job_id=None):
        self.keep(job_wrapper, job_destination, files_dir, job_id)


@pytest.mark.parametrize("job_state", [Until25, Since26])
def test_a_job_is_made_whichever_parameter_comes_first(job_state, monkeypatch):
    for name in ("galaxy", "galaxy.jobs.runners", "galaxy.tool_util.output_checker", "galaxy.util"):
        monkeypatch.setitem(sys.modules, name, Mock(AsynchronousJobState=job_state, AsynchronousJobRunner=object))
    plug_in = runpy.run_module("asyncrunner.galaxy.runner")
    wrapper = Mock(working_directory="/jobs/7", job_destination=SimpleNamespace(id="cluster", params={}))
    job = plug_in["_Job"](wrapper, "galaxy-7-1", SimpleNamespace(backend=None, reruns=3))
    assert (job.job_wrapper, job.job_id, job.spec.destination.name) == (wrapper, "galaxy-7-1", "cluster")
    assert job.spec.stdout == "/jobs/7/output_file"
