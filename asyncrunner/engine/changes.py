"""What happens when a known job is submitted again with changes."""

from collections.abc import Mapping

from asyncrunner.config.destinations import Static
from asyncrunner.config.routing import Routing
from asyncrunner.model.errors import InputError
from asyncrunner.model.spec import Job, is_same_job, own_request, routing_keys
from asyncrunner.model.state import IN_FLIGHT, JobState, Step
from asyncrunner.store.store import Store


class Resubmission:
    """How one submission treats known jobs. `again` and `replace` are the arguments of `submit`."""

    def __init__(self, again: bool, replace: bool, routing: Routing) -> None:
        self.again = again
        self.replace = replace
        self._routing = routing
        self._texts: dict[str | None, bytes | None] = {None: None}  # of scripts, by their keys

    async def read_scripts(self, store: Store, known: Mapping[str, JobState], specs: Mapping[str, Job]) -> None:
        """Reads the texts to compare. Keys will not do: a key also changes with the script's environment."""
        # Waiting jobs too, since one may be in a batch by the time that the change is applied.
        concerned = (job for job in known.values() if job.state not in ("queued", "running", "succeeded"))
        for job in concerned if self.replace else ():
            for key in {job.spec.script, specs[job.name].script} - self._texts.keys():
                script = await store.script(key or "")
                self._texts[key] = script.text if script else None

    def check(self, job: JobState, spec: Job, position: int) -> None:
        if is_same_job(job.spec, spec):
            return
        if not self.replace or job.adopted:
            problem = (
                f"a job with another command, cwd or env is already named {job.name!r}; give this one another name, "
                f"{'' if job.adopted else 'submit it with `replace`, '}or use another state folder"
            )
        elif job.step in IN_FLIGHT:
            problem = (
                f"the job {job.name!r} has another command, cwd or env now, but its scheduler still has the old one; "
                "cancel it or let it end, and then repeat this"
            )
        elif job.state == "succeeded" and not self.again:
            problem = (
                f"the job {job.name!r} had succeeded, and has another command, cwd or env now; add --again to rerun "
                "every job that has ended, or `asyncrunner forget` this one to run it alone"
            )
        else:
            return
        raise InputError(problem, position, "name")

    def why_rerun(self, job: JobState, spec: Job) -> str | None:
        """Why `replace` reruns a job that has ended or paused, or None if it does not."""
        if not self.replace or job.step is not Step.REST or job.is_blocked or job.adopted:
            return None
        had = {"paused": "was paused", "cancelled": "was cancelled"}.get(job.state, f"had {job.state}")
        if not is_same_job(job.spec, spec) or (job.state != "succeeded" and self._is_edited(job.spec, spec)):
            return f"has changed and {had}"
        if job.state == "failed" and _never_ran(job) and self._would_go_otherwise(job, spec):
            return "was rejected, and its destination may have changed"
        return None

    def must_be_called_back(self, job: JobState, spec: Job) -> bool:
        """Whether the job is being submitted with an older text of its script. Its state is still `waiting`."""
        return job.step is Step.SUBMIT and not job.cancelling and self._has_other_text(job.spec, spec)

    def _has_other_text(self, old: Job, new: Job) -> bool:
        is_read = self._texts.keys() >= {old.script, new.script}
        return is_read and self._texts[old.script] != self._texts[new.script]

    def _is_edited(self, old: Job, new: Job) -> bool:
        if self._has_other_text(old, new):
            return True
        return (own_request(old), routing_keys(old)) != (own_request(new), routing_keys(new))

    def _would_go_otherwise(self, job: JobState, spec: Job) -> bool:
        """Whether the job might get another placement now. With a resolver it always might."""
        try:
            static = [each for each in self._routing.route(spec) if isinstance(each, Static)]
            keys = {self._routing.placement(each, (), spec).key for each in static}
        except InputError:  # only another handler has its destination
            return False
        return not job.attempts or job.attempt.placement.key not in keys


def _never_ran(job: JobState) -> bool:
    return all(each.diagnosis and each.diagnosis.cause == "rejected" for each in job.attempts[job.budget_from :])
