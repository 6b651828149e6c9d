"""HTCondor jobs that were submitted by other means: the queue while it has them, the history after that."""

import logging
import posixpath
from collections.abc import Collection

from asyncrunner.backends.base import Ended, ForeignJob, Over, Running
from asyncrunner.backends.htcondor import ads, verdict
from asyncrunner.backends.htcondor.ads import Ad, Status
from asyncrunner.backends.htcondor.commands import Commands
from asyncrunner.backends.htcondor.ids import JobIds, parse_ids
from asyncrunner.backends.htcondor.rescue import HtcondorRescue

log = logging.getLogger("asyncrunner")

_ATTRIBUTES = (
    *ads.ATTRIBUTES,
    *("Cmd", "Args", "Arguments", "JobBatchName", "QDate", "Iwd", "Out", "Err", "TotalSubmitProcs", "PeriodicRelease"),
    *("RequestCpus", "RequestMemory", "RequestDisk", "RequestGPUs", "AllowedJobDuration", "AllowedExecuteDuration"),
)


class HtcondorForeign:
    """Looks up and removes jobs by the ids that users give."""

    def __init__(self, commands: Commands, poll_interval: float, shared_filesystem: bool) -> None:
        self.poll_interval = poll_interval
        self._commands = commands
        self.rescue = HtcondorRescue(commands, shared_filesystem, _ATTRIBUTES, _foreign_job)

    async def look_up(self, ids: Collection[str]) -> dict[str, list[ForeignJob]]:
        asked = {text: parse_ids(text) for text in ids}
        found: dict[JobIds, list[ForeignJob]] = {}
        for schedd, wanted in _by_schedd(ids).items():
            found |= await self._look_up_at(schedd, wanted)
        # A list with an unknown id in it is unknown, or that id would be passed over in silence.
        whole = {text: parts for text, parts in asked.items() if all(found[each] for each in parts)}
        return {text: [foreign_job for each in whole.get(text, ()) for foreign_job in found[each]] for text in asked}

    async def _look_up_at(self, schedd: str | None, wanted: set[JobIds]) -> dict[JobIds, list[ForeignJob]]:
        clusters: dict[str, dict[int, ForeignJob]] = {each.cluster: {} for each in wanted}
        sizes: dict[str, int] = {}
        for ad in await self._commands.queue(schedd, " ".join(clusters), _ATTRIBUTES):
            clusters[ad.cluster][ad.proc] = _foreign_job(ad, schedd, in_queue=True)
            sizes[ad.cluster] = ad.number("TotalSubmitProcs") or 0

        def known(each: JobIds) -> list[ForeignJob]:
            members = clusters[each.cluster]
            if each.procs is not None and len(each.procs) <= len(members):
                return [members[proc] for proc in each.procs if proc in members]
            return [members[proc] for proc in sorted(members) if each.procs is None or proc in each.procs]

        counts = {each: sizes.get(each.cluster) if each.procs is None else len(each.procs) for each in wanted}
        if gone := {each for each in wanted if len(known(each)) != counts[each]}:
            most = None if any(each.procs is None for each in gone) else sum(len(each.procs or ()) for each in gone)
            for ad in await self._commands.history(schedd, _constraint(gone), most, _ATTRIBUTES):
                clusters[ad.cluster].setdefault(ad.proc, _foreign_job(ad, schedd, in_queue=False))
        found = {each: known(each) for each in wanted}
        for each, members in found.items():
            if 0 < len(members) < (counts[each] or 0):
                log.warning("only %d of the %d jobs of cluster %s exist now", len(members), counts[each], each.cluster)
        return found

    async def cancel(self, ids: Collection[str]) -> None:
        for schedd, doomed in _by_schedd(ids).items():
            await self._commands.remove(schedd, _constraint(doomed))


def _by_schedd(ids: Collection[str]) -> dict[str | None, set[JobIds]]:
    groups: dict[str | None, set[JobIds]] = {}
    for text in ids:
        for each in parse_ids(text):
            groups.setdefault(each.schedd, set()).add(each)
    return groups


def _constraint(ids: set[JobIds]) -> str:
    clusters, singles, ranges = [], [], []
    for _, cluster, procs in ids:
        if procs is None:
            clusters.append(cluster)
        elif len(procs) == 1:
            singles.append(f'"{cluster}.{procs.start}"')
        else:
            ranges.append(f"(ClusterId == {cluster} && ProcId >= {procs.start} && ProcId < {procs.stop})")
    whole = f"member(ClusterId, {{{','.join(clusters)}}})"
    return " || ".join([whole, f'member(strcat(ClusterId, ".", ProcId), {{{",".join(singles)}}})', *ranges])


def _foreign_job(ad: Ad, schedd: str | None, in_queue: bool) -> ForeignJob:
    run = verdict.Run(is_foreign=True)
    seen = verdict.of_ad(run, ad, ad.request)
    if in_queue and ad.status == Status.REMOVED and ad.text("RemoteHost"):  # its processes are not gone yet
        seen = Running(run.started_at, run.node, run.restarts)

    def path(name: str) -> str | None:
        given = ad.text(name)
        return None if given in (None, "/dev/null") else posixpath.join(ad.text("Iwd") or "", given or "")

    return ForeignJob(
        id=f"{ad.cluster}.{ad.proc}{f'@{schedd}' if schedd else ''}",
        name=ad.text("JobBatchName"),
        command=" ".join(filter(None, (ad.text("Cmd"), ad.text("Arguments") or ad.text("Args")))),
        folder=ad.text("Iwd"),
        request=ad.request,
        submitted_at=ad.number("QDate"),
        stdout=path("Out"),
        stderr=path("Err"),
        seen=Ended(seen.outcome) if isinstance(seen, Over) else seen,
        may_go_on=ad.status == Status.HELD and ad.may_be_true("PeriodicRelease"),
        is_held=ad.status == Status.HELD,
    )
