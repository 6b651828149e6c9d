"""One destination, static or dynamic: from the config, a job, or a resolver's answer. And a tool's exceptions to it.

A key is a field of `Destination`. A field of `ResolvedDestination` with the same name and type receives its value.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner import backends
from asyncrunner.backends.base import Params
from asyncrunner.config import fields, guards, hints, learning
from asyncrunner.config.bundles import compile_bundle, read_bundle
from asyncrunner.config.galaxy.arguments import is_galaxys
from asyncrunner.config.galaxy.params import TYPE_OF_RUNNER, translate
from asyncrunner.config.galaxy.translation import Translation
from asyncrunner.config.resolvers import ARGUMENTS, ResolverLoader, arguments_of
from asyncrunner.config.rules import compile_rules, read_rules
from asyncrunner.model.errors import InputError, suggest, under
from asyncrunner.model.placement import Hints, Placement, ResolvedDestination
from asyncrunner.model.resources import KEY_OF, Resources, excess, parse_resources
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.spec import AUTO, Destination, Rule, own_request
from asyncrunner.policy.rules import DEFAULT_MAX_ATTEMPTS, DEFAULT_RULES

_STATIC = fields.readers_of(
    Destination,
    **fields.RESOURCES | {"memory": lambda value: AUTO if value == AUTO else fields.size(value)},
    **hints.READERS,
    **learning.READERS,
    auto=learning.read_auto,
    bundle=read_bundle,
    stall=guards.read_stall,
    checkpoint=guards.read_checkpoint,
    limits=lambda value: fields.read_fields(value, fields.RESOURCES, "{memory: 256G}"),
    resubmit=read_rules,
    params=fields.params,
    env=fields.environment,
    tags=fields.list_of(fields.name),
    resolver=fields.anything,
)
del _STATIC["resolver"]  # it makes a destination dynamic
# The keys that a tool, or a dynamic destination, may also have.
_OF_TOOL = {key: _STATIC[key] for key in ("resubmit", *hints.READERS, *learning.READERS)}
_OF_DYNAMIC = _OF_TOOL | {key: _STATIC[key] for key in ("limits", "max_attempts", "params", "tags")}
_TIMING = {"debounce": fields.seconds, "timeout": fields.interval}
_IF_BARE = {
    "limits": "indent the limits under it, or remove it",
    "resubmit": "write `resubmit: []` for no rules, or remove it for the default ones",
}


class Tool(Struct, frozen=True, kw_only=True, eq=False):
    """An entry under `tools`: where a tool's jobs go, and what holds for them wherever they run."""

    destination: str | None = None
    resubmit: list[Rule] = []  # tried before the destination's
    overrides: Destination = Destination()


ANY_TOOL = Tool()


class Dynamic(Struct, frozen=True, kw_only=True, eq=False):
    """A destination whose resolver, a function of the user's, says where each attempt goes."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[str, ...]
    is_galaxys: bool  # it is one of Galaxy's rule functions, so its `job` argument imitates Galaxy's
    spec: Destination  # its params and tags, and what its answers may inherit
    debounce: float = 0.2
    timeout: float = 30


class Static:
    """A destination on one backend, checked against that backend."""

    def __init__(
        self, spec: Destination, name: str, known: Mapping[str, BackendSettings], top: Mapping[str, Any]
    ) -> None:
        """`spec` is from `read_static`, and `top` has the config's own keys."""
        backend = _backend(spec, known)
        with under("galaxy_params"):
            galaxy = translate(known[backend], spec.galaxy_params) if spec.galaxy_params else Translation()
        with under("galaxy_params" if galaxy.params and not spec.params else "params"):
            params = backends.read_params(known[backend], galaxy.params | spec.params)
            request = _combined(own_request(spec), params)
        auto = None
        if spec.memory == AUTO:
            if request.memory_mb or params.memory_per_core_mb:
                raise InputError("a param sets memory, and so does `memory: auto`; remove one", "params")
            auto, start = learning.compile_auto(spec.auto or {}, parse_resources(**spec.limits or {}).memory_mb)
            request = replace(request, memory_mb=start)
        elif spec.auto is not None:
            raise InputError("it has no effect without `memory: auto`; add that, or remove this", "auto")
        self.spec = spec
        self.backend = backend
        self._top = top
        self._own = fields.carried_over(
            spec,
            ResolvedDestination,
            name=name,
            backend=backend,
            request=request,
            memory_per_core_mb=params.memory_per_core_mb,
            params=galaxy.expressions | params.options,
            setup=tuple(spec.setup),
            auto=auto,
            bundle=compile_bundle(spec.bundle, known[backend]),
            stall_s=guards.compile_stall(spec.stall),
            checkpoint=guards.compile_checkpoint(spec.checkpoint),
            rules=(),
        )
        self._placements: dict[tuple[tuple[Dynamic, ...], Tool], Placement] = {}

    def placement(self, via: tuple[Dynamic, ...] = (), tool: Tool = ANY_TOOL) -> Placement:
        """In order of precedence: the tool's keys, this destination's, those of the resolvers `via`, the config's."""
        if (via, tool) not in self._placements:
            specs = (tool.overrides, self.spec, *(dynamic.spec for dynamic in reversed(via)))
            given = ChainMap(*map(fields.set_in, specs), dict(self._top))
            rules = compile_rules(given["resubmit"]) if "resubmit" in given else DEFAULT_RULES
            destination = replace(
                self._own,
                rules=compile_rules(tool.resubmit) + rules,
                limits=parse_resources(**given.get("limits", {})),
                max_attempts=given.get("max_attempts", DEFAULT_MAX_ATTEMPTS),
                hints=reduce(Hints.over, map(hints.compile_hints, specs)),
                is_answer=bool(via),
                learn=given.get("learn", True),
                scouts=learning.compile_scouts(given.get("scouts")),
                brake=learning.compile_brake(given.get("brake")),
            )
            self._placements[via, tool] = Placement(destination)
        return self._placements[via, tool]

    def check_within_limits(self) -> None:
        destination = self.placement().destination
        if too_much := excess(destination.request, destination.limits):
            raise InputError(f"its own {too_much}; lower the one or raise the other", "limits")


def by_name(value: Any) -> dict[str, Any]:
    """The `destinations` section, whose entries are read once the backends are known."""
    declared = fields.map_of(fields.anything, example="{standard: {memory: 4G}}")(value)
    if any(key in _STATIC and isinstance(each, str) and not fields.is_absent(each) for key, each in declared.items()):
        raise InputError("each destination needs a name above its keys, as in `destinations: {standard: {memory: 4G}}`")
    return declared


def is_dynamic(value: Any) -> bool:
    if isinstance(value, Destination):
        return value.resolver is not None
    return isinstance(value, Mapping) and "resolver" in value


def read_static(value: Any) -> Destination:
    if is_dynamic(value):
        raise InputError("a dynamic destination belongs in the config; give its name here", "resolver")
    fields.refuse_bare(value, **_IF_BARE)
    return Destination(**fields.read_fields(value, _STATIC, "{backend: hpc, memory: 4G}", "destination"))


def read_dynamic(value: Destination | Mapping[str, Any], name: str, loader: ResolverLoader) -> Dynamic:
    if isinstance(value, Destination):
        defaults = Destination(name=name)
        value = {key: item for key, item in fields.set_in(value).items() if item != getattr(defaults, key)}
    for key in sorted(value.keys() & _STATIC.keys() - _OF_DYNAMIC.keys()):
        raise InputError("it has no effect beside `resolver`; set it in the Destination that the resolver returns", key)
    fields.refuse_bare(value, **_IF_BARE)
    readers = _OF_DYNAMIC | _TIMING | {"resolver": loader.load}
    given = fields.read_fields(value, readers, "{resolver: site_rules.py:route}", "dynamic")
    fields.require(given, "resolver", "site_rules.py:route")
    function, timing = given.pop("resolver"), {key: given.pop(key) for key in _TIMING if key in given}
    spec = Destination(**given)
    for key in sorted(spec.params.keys() & ARGUMENTS):
        raise InputError("every resolver already has an argument of that name; rename the param", "params", key)
    with under("resolver"):
        arguments = arguments_of(function, spec.params)
    in_galaxys_style = is_galaxys(function, set(arguments) - spec.params.keys())
    return Dynamic(name=name, function=function, arguments=arguments, is_galaxys=in_galaxys_style, spec=spec, **timing)


def read_tool(value: Any) -> Tool:
    """A bare name is short for `{destination: NAME}`."""
    if not isinstance(value, Mapping):
        return Tool(destination=fields.name(value))
    given = fields.read_fields(value, _OF_TOOL | {"destination": fields.name}, "{destination: large}", "tool")
    destination, rules = given.pop("destination", None), given.pop("resubmit", [])
    return Tool(destination=destination, resubmit=rules, overrides=Destination(**given))


def _backend(spec: Destination, known: Mapping[str, BackendSettings]) -> str:
    if spec.backend is None:
        if len(known) == 1:
            return next(iter(known))
        raise InputError(f"`backend` is missing; add one of: {', '.join(known)}")
    if spec.backend in known:
        return spec.backend
    kind = TYPE_OF_RUNNER.get(spec.backend)
    alike = [name for name, settings in known.items() if settings.__struct_config__.tag == kind]
    if len(alike) > 1:
        raise InputError(f"several backends are of type {kind}; use one of: {', '.join(alike)}", "backend")
    if not alike:
        raise InputError(f"there is no backend {spec.backend!r}; {suggest(spec.backend, known)}", "backend")
    return alike[0]


def _combined(own: Resources, params: Params) -> Resources:
    amounts = {}
    for field, key in KEY_OF.items():
        mine, theirs = getattr(own, field), getattr(params.request, field)
        per_core = key == "memory" and params.memory_per_core_mb
        if mine is not None and (per_core or theirs not in (None, mine)):
            raise InputError(f"a param sets {key}, and so does `{key}`; remove one")
        amounts[field] = theirs if mine is None else mine
    return Resources(**amounts)
