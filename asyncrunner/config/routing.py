"""A whole config, checked: which backends and destinations there are, and which job goes where."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from asyncrunner.backends.registry import DEFAULT, TYPES
from asyncrunner.config import fields, learning
from asyncrunner.config.backends import read_backends
from asyncrunner.config.database import database_url
from asyncrunner.config.destinations import (
    ANY_TOOL,
    Dynamic,
    Static,
    Tool,
    by_name,
    is_dynamic,
    read_dynamic,
    read_static,
    read_tool,
)
from asyncrunner.config.overlay import overlaid_by
from asyncrunner.config.resolvers import ResolverLoader
from asyncrunner.config.text_file import TextFile
from asyncrunner.model.errors import InputError, suggest, under
from asyncrunner.model.placement import Placement, digest
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.spec import Destination, Job, Rule, overlay_keys

_INLINE_KEPT = 1000


class Routing:
    """A checked config, which the engine asks where each job may go."""

    def __init__(self, value: Any, base: Path) -> None:
        readers: dict[str, fields.Reader[Any]] = {
            "backends": lambda value: read_backends(value, base),
            "destinations": by_name,
            "default": fields.name,
            "tools": fields.map_of(read_tool),
            "max_attempts": fields.whole(),
            "retention": lambda time: None if time == "forever" else fields.interval(time),
            "database": database_url,
            **learning.READERS,
        }
        given = fields.read_fields(value, readers, "backends: {hpc: {type: slurm}}", "config")
        self.backends: dict[str, BackendSettings] = given.get("backends") or {DEFAULT.type_name: DEFAULT}
        # The backends that a job may ask for by type, if the config lists none.
        self.implied = {} if given.get("backends") else {name: kind() for name, kind in TYPES.items()}
        self._all_backends = self.implied | self.backends
        self.shares_files = not any(each.in_containers for each in self.backends.values())
        self.is_all_here = all(each.is_here or each.in_containers for each in self.backends.values())
        self.top = given
        self.retention: float | None = given.get("retention")
        self.database: str | None = given.get("database")
        self.tools: dict[str, Tool] = given.get("tools", {})
        self._inline: dict[str, Static] = {}
        self._overlays: dict[str, Placement] = {}
        self._routes: dict[object, list[Static | Dynamic]] = {}  # a cache, for jobs that name their backend

        # With no destinations, each backend is one.
        declared = given.get("destinations") or {name: {"backend": name} for name in self.backends}
        self.destinations = self._read_destinations(declared, ResolverLoader(base))
        self._members = self._names_and_tags()
        self.targets = frozenset(self._members)
        self._default: str | None = given.get("default") or (next(iter(declared)) if len(declared) == 1 else None)
        self._check_references()

    @classmethod
    def of_file(cls, file: TextFile, value: Any) -> "Routing":
        """An empty file is the default config, and paths are relative to the file."""
        return cls({} if fields.is_absent(value) else value, Path(file.name).expanduser().absolute().parent)

    def backend(self, name: str) -> tuple[str, BackendSettings]:
        """By its name, or else by its type: the config's only one of that type, or one with the default settings."""
        if name in self.backends:
            return name, self.backends[name]
        if name not in TYPES:
            raise InputError(f"there is no backend {name!r}; {suggest(name, {*self.backends, *TYPES})}")
        alike = [(key, settings) for key, settings in self.backends.items() if type(settings) is TYPES[name]]
        if len(alike) > 1:
            raise InputError(f"several backends are of type {name}; use one of: {', '.join(key for key, _ in alike)}")
        return alike[0] if alike else (name, TYPES[name]())

    def members(self, target: str) -> list[Static | Dynamic]:
        """The destination of that name, or those with that tag."""
        if target not in self._members:
            raise InputError(f"there is no destination or tag {target!r}; {suggest(target, self._members)}")
        return self._members[target]

    def tool(self, job: Job) -> Tool:
        return self.tools.get(job.tool or "", ANY_TOOL)

    def route(self, job: Job) -> list[Static | Dynamic]:
        """Where a job's first attempt may go."""
        target = job.destination or self.tool(job).destination or self._default
        if job.backend and isinstance(target, Destination):
            return self._confined(job.backend, job.destination, target)
        if job.backend:
            if (key := (job.backend, job.destination, target)) not in self._routes:
                self._routes[key] = self._confined(job.backend, job.destination, target)
            return self._routes[key]
        if isinstance(target, str) and target in self._members:
            return self._members[target]
        with under("destination"):
            if target:
                return self._at(target)
        raise InputError(
            f"the job has no destination, and the config no `default`; set either to one of: {', '.join(self._members)}"
        )

    def _confined(self, backend: str, own: object, target: str | Destination | None) -> list[Static | Dynamic]:
        with under("destination"):
            usual = self._at(target) if target else []
        with under("backend"):
            return self._route_to(backend, own, usual)

    def _at(self, target: str | Destination) -> list[Static | Dynamic]:
        return self.members(target) if isinstance(target, str) else [self.inline(target, "inline")]

    def _backends_meant_by(self, wanted: str) -> list[str]:
        known = self._all_backends
        names = [wanted] if wanted in known else [name for name, each in known.items() if each.type_name == wanted]
        if not names:
            cure = f"add one, as in `backends: {{hpc: {{type: {wanted}}}}}`" if wanted in TYPES else ""
            cure = cure or suggest(wanted, {*known, *(each.type_name for each in known.values())})
            raise InputError(f"there is no backend {wanted!r}{' in the config' * (wanted in TYPES)}; {cure}")
        return names

    def _route_to(self, wanted: str, own: object, usual: list[Static | Dynamic]) -> list[Static | Dynamic]:
        """The job's usual destinations that are on the wanted backend, or else that backend's only destination."""
        names = self._backends_meant_by(wanted)

        def fitting(members: Iterable[Static | Dynamic]) -> list[Static | Dynamic]:
            return [each for each in members if isinstance(each, Static) and each.backend in names]

        may_ask_a_resolver = own or self.backends.keys() <= set(names)  # or it might choose another backend
        if found := fitting(usual) + [each for each in usual if isinstance(each, Dynamic) and may_ask_a_resolver]:
            return found
        if own:
            raise InputError(f"the job's destination is not on {wanted}; leave one of the two out")
        if self.implied and self.top.get("destinations") and wanted not in self.backends:
            raise InputError(
                f"the config lists no backends, so its destinations are on this machine and would not apply "
                f"on {wanted}; add `backends: {{hpc: {{type: {wanted}}}}}` to move them there. To keep some "
                "here, also add the backend `here: {type: local}`, and give each destination its `backend`"
            )
        found = fitting(self.destinations.values()) or [self.inline(Destination(backend=name), name) for name in names]
        if len(found) > 1:
            choices = ", ".join(each.placement().destination.name for each in found if isinstance(each, Static))
            raise InputError(f"there are several ways to {wanted}, and none is the `default`; name one of: {choices}")
        return found

    def placement(self, static: Static, via: tuple[Dynamic, ...], job: Job) -> Placement:
        """The destination with the tool's and then the job's overrides.

        Raises InputError if the job cannot go there.
        """
        if job.backend and static.backend not in self._backends_meant_by(job.backend):  # a rule may send it anywhere
            name = static.placement().destination.name
            raise InputError(f"the job is confined to {job.backend}, and destination {name!r} is elsewhere", "backend")
        placement = static.placement(via, self.tool(job))
        if (own := overlay_keys(job)).count(None) == len(own):
            return placement
        key = digest((placement.key, *own, job.memory is None))
        if key not in self._overlays:
            self._check_targets(job.resubmit)
            if len(self._overlays) >= _INLINE_KEPT:
                self._overlays.clear()
            self._overlays[key] = Placement(overlaid_by(job, placement.destination, self.settings_of(static)))
        return self._overlays[key]

    def settings_of(self, static: Static) -> BackendSettings:
        return self._all_backends[static.backend]

    def inline(self, spec: Destination, name: str) -> Static:
        """A destination that is not in the config. `spec` is from `read_static`."""
        key = digest((spec, name))
        static = self._inline.get(key)
        if not static:
            static = Static(spec, spec.name or name, self._backends_for(spec), self.top)
            self._check_targets(spec.resubmit)
            if len(self._inline) >= _INLINE_KEPT:
                self._inline.clear()
            self._inline[key] = static
        return static

    def _backends_for(self, spec: Destination) -> dict[str, BackendSettings]:
        return self.implied if spec.backend in self.implied else self.backends

    def _read_destinations(self, declared: dict[str, Any], loader: ResolverLoader) -> dict[str, Static | Dynamic]:
        destinations: dict[str, Static | Dynamic] = {}
        for name, value in declared.items():
            with under("destinations", name):
                if is_dynamic(value):
                    destinations[name] = read_dynamic(value, name, loader)
                    continue
                spec = read_static({} if fields.is_absent(value) else value)
                if spec.name not in (None, name):
                    raise InputError(f"its name is its key, {name!r}; remove this", "name")
                destinations[name] = static = Static(spec, name, self.backends, self.top)
                static.check_within_limits()
        return destinations

    def _names_and_tags(self) -> dict[str, list[Static | Dynamic]]:
        tagged: dict[str, list[Static | Dynamic]] = defaultdict(list)
        for name, destination in self.destinations.items():
            for tag in destination.spec.tags:
                if tag in self.destinations:
                    raise InputError(f"{tag!r} is also a destination's name; rename one", "destinations", name, "tags")
                tagged[tag].append(destination)
        return {name: [destination] for name, destination in self.destinations.items()} | tagged

    def _check_references(self) -> None:
        if self._default:
            with under("default"):
                self.members(self._default)
        for name, tool in self.tools.items():
            with under("tools", name):
                if tool.destination:
                    with under("destination"):
                        self.members(tool.destination)
                self._check_targets(tool.resubmit)
        for name, destination in self.destinations.items():
            with under("destinations", name):
                self._check_targets(destination.spec.resubmit)

    def _check_targets(self, rules: list[Rule] | None) -> None:
        for position, rule in enumerate(rules or ()):
            if rule.destination and not rule.handler:  # another handler may have other destinations
                with under("resubmit", position, "destination"):
                    self.members(rule.destination)
