"""What a cluster allows one job, as far as Slurm tells an ordinary user."""

import re
from collections.abc import Sequence

from msgspec import Struct

from asyncrunner.backends.slurm.output import clock_seconds, tres_amounts
from asyncrunner.model.resources import Resources

# The names of sacctmgr's fields. An association has only the first four.
_LIMITS = ("MaxWall", "MaxTRES", "MaxTRESPerNode", "GrpTRES", "MaxTRESPerUser", "MaxTRESPerAccount")
_OF_QOS = ("Name", "Flags", *_LIMITS)
_OF_ASSOCIATION = ("Account", "Partition", "DefaultQOS", "QOS", *_LIMITS[:4])

Record = dict[str, str]


def questions(on_cluster: str, cluster_name: str) -> list[str]:
    """The commands whose output `Limits` takes. Any may fail: a site may have no accounting, or keep it private."""
    show, user = "timeout 10 sacctmgr --noheader --parsable2 show", '"$(id -un)"'
    mine = f"association user={user} cluster={cluster_name}"
    return [
        f"scontrol {on_cluster} --all --oneliner show partition",
        f"sinfo {on_cluster} --all --noheader --exact --format='%R %m'",
        f"{show} qos format={','.join(_OF_QOS)}",
        f"{show} {mine} format={','.join(_OF_ASSOCIATION)}",
        f"{show} {mine} format=Account,Lineage",  # since 23.11
        f"{show} user {user} format=DefaultAccount",
    ]


class Request(Struct, frozen=True):
    """Where a job asks to run. What is empty is the user's default."""

    partition: str = ""
    account: str = ""
    qos: str = ""


class Limits:
    """The answers to `questions`: partitions, nodes, QOSes and the user's associations."""

    def __init__(self, answers: Sequence[str], max_memory_mb: int | None) -> None:
        partitions, nodes, qoses, associations, lineages, default_account = answers
        described = (dict(re.findall(r"(\w+)=(\S*)", line)) for line in partitions.splitlines())
        self._partitions = {each["PartitionName"]: each for each in described if "PartitionName" in each}
        self._node_sizes = [(name, int(size)) for name, size in re.findall(r"^(\S+) (\d+)$", nodes, re.M)]
        self._qoses = {each["Name"]: each for each in _records(qoses, _OF_QOS)}
        self._associations = _records(associations, _OF_ASSOCIATION)
        self._lineages = {each["Account"]: each["Lineage"] for each in _records(lineages, ("Account", "Lineage"))}
        self._default_account = default_account.strip()
        self._max_memory_mb = max_memory_mb

    def most(self, request: Request, nodes: int = 1) -> Resources:
        """The memory on each node, and the time. With several partitions, the most that any allows."""
        each = [self._most_in(name, request, nodes) for name in self._partition_names(request)]
        return Resources(
            memory_mb=_largest([memory for memory, _ in each]), walltime_s=_largest([time for _, time in each])
        )

    def exceeded_alone(self, request: Request, tres: str) -> str | None:
        """In words, a limit on running jobs together that this one is over by itself."""
        wanted, exceeded = tres_amounts(tres), []
        for partition in self._partition_names(request):
            limits = [(kind, self._tres(kind, partition, request)) for kind in _LIMITS[3:]]
            over = [
                f"it asks for {name}={wanted[name]}, and {kind} allows {most}"
                for kind, amounts in limits
                for name, most in amounts.items()
                if wanted.get(name, 0) > most
            ]
            exceeded.append(over[0] if over else None)
        return exceeded[0] if all(exceeded) else None

    def why_forbidden(self, request: Request) -> str | None:
        """The reason, if every partition of the request is closed to its account."""
        account = request.account or self._default_account
        if not (lineage := set(filter(None, self._lineages.get(account, "").split("/")))):
            return None

        def is_closed(name: str) -> bool:
            partition = self._partitions.get(name, {})
            allowed, denied = (set(partition.get(key, "ALL").split(",")) for key in ("AllowAccounts", "DenyAccounts"))
            return bool(denied & lineage) or allowed.isdisjoint({"ALL", "root", *lineage})

        is_forbidden = all(map(is_closed, self._partition_names(request)))
        return f"the partition does not permit account {account}" if is_forbidden else None

    def lacks_account(self, request: Request) -> bool:
        return bool(self._associations) and all(each["Account"] != request.account for each in self._associations)

    def lacks_qos(self, request: Request) -> bool:
        ours = [each["QOS"].split(",") for each in self._associations if each["Account"] == request.account]
        return bool(ours) and not any(request.qos in allowed for allowed in ours)

    def never_has_nodes(self, request: Request, nodes: int) -> bool:
        """Whether no partition of the request allows that many nodes, counting those that are down."""

        def is_beyond(name: str) -> bool:
            counts = {key: int(n) for key, n in self._partitions.get(name, {}).items() if n.isdecimal()}
            if "TotalNodes" not in counts:
                return False
            return not counts.get("MinNodes", 0) <= nodes <= min(counts["TotalNodes"], counts.get("MaxNodes", nodes))

        return all(map(is_beyond, self._partition_names(request)))

    def _partition_names(self, request: Request) -> list[str]:
        default = (name for name, each in self._partitions.items() if each.get("Default") == "YES")
        return (request.partition or next(default, "")).split(",")

    def _most_in(self, name: str, request: Request, nodes: int) -> tuple[int | None, int | None]:
        partition, sources = self._partitions.get(name, {}), self._sources(name, request)
        own = partition.get("MaxMemPerNode", "")
        memory = [
            int(own) if own.isdecimal() else self._max_memory_mb,
            max((size for each, size in self._node_sizes if each == name), default=None),
            *(
                self._tres(kind, name, request).get("mem", 0) // (1 if kind == "MaxTRESPerNode" else nodes)
                for kind in _LIMITS[1:]
            ),
        ]
        times = [next((each["MaxWall"] for each in sources if each["MaxWall"]), "")]
        if not any("PartitionTimeLimit" in each.get("Flags", "") for each in sources):
            times.append(partition.get("MaxTime", ""))
        return min(filter(None, memory), default=None), min(filter(None, map(clock_seconds, times)), default=None)

    def _tres(self, kind: str, partition: str, request: Request) -> dict[str, int]:
        amounts: dict[str, int] = {}
        for source in reversed(self._sources(partition, request)):
            amounts |= tres_amounts(source.get(kind, ""))
        return amounts

    def _sources(self, partition: str, request: Request) -> list[Record]:
        """The QOSes and the association, in order: for each limit, Slurm obeys the first that sets it."""
        account = request.account or self._default_account
        fitting = [a for a in self._associations if a["Account"] == account and a["Partition"] in (partition, "")]
        association = max(fitting, key=lambda each: each["Partition"], default={})
        allowed = association.get("QOS", "")
        usual = association.get("DefaultQOS") or (allowed if allowed and "," not in allowed else "normal")
        own = self._qoses.get(request.qos or usual, {})
        of_partition = self._qoses.get(self._partitions.get(partition, {}).get("QoS", ""), {})
        qoses = (own, of_partition) if "OverPartQOS" in own.get("Flags", "") else (of_partition, own)
        return [each for each in (*qoses, association) if each]


def _records(text: str, fields: Sequence[str]) -> list[Record]:
    rows = (line.split("|") for line in text.splitlines())
    return [dict(zip(fields, row, strict=True)) for row in rows if len(row) == len(fields)]


def _largest(amounts: list[int | None]) -> int | None:
    """None is no limit."""
    return None if None in amounts else max(filter(None, amounts))
