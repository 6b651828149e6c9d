"""What is wrong with a job_conf, most of which Galaxy does not report."""

from asyncrunner.backends.registry import TYPES
from asyncrunner.config.galaxy.params import translate
from asyncrunner.config.text_file import Keys, TextFile
from asyncrunner.galaxy.job_conf.conditions import FAILURES, check_expression, holds_for_ever
from asyncrunner.galaxy.job_conf.contents import Environment, JobConf
from asyncrunner.galaxy.job_conf.functions import function_of, modules_of, unmet_arguments
from asyncrunner.galaxy.job_conf.reading import read_job_conf
from asyncrunner.model.errors import InputError, suggest, under
from asyncrunner.model.placement import ResubmitRule
from asyncrunner.policy import reachability

_NO_CEILING = 10**7  # attempts


def examine(file: TextFile) -> JobConf:
    """The job_conf with all its problems. Raises InputError if nothing can be made of it."""
    conf = read_job_conf(file)
    if conf.default:
        _check_target(conf, ("execution", "default"), "the default", conf.default)
    elif not conf.environments:
        conf.note("error", ("execution",), "there is no destination; add one")
    elif len(conf.environments) > 1:
        conf.note("error", ("execution",), "there are several destinations and no `default`; name one")
    for tool in conf.tools:
        _check_target(conf, tool.keys, f"tool {tool.name!r}", tool.target)
    for each in conf.environments.values():
        if not each.is_dynamic:
            _check_runner(conf, each)
        _check_rules(conf, each)
    _check_functions(conf)
    _check_loops(conf)
    return conf


def _check_target(conf: JobConf, keys: Keys, subject: str, target: str | None) -> None:
    if target and not conf.members(target):
        known = {name for each in conf.environments.values() for name in (each.id, *each.tags)}
        conf.note("error", keys, f"{subject}: there is no destination or tag {target!r}; {suggest(target, known)}")


def _check_runner(conf: JobConf, each: Environment) -> None:
    runner = conf.runners.get(each.runner)
    if not runner:
        problem = f"there is no runner {each.runner!r}; {suggest(each.runner, conf.runners)}"
        conf.note("error", (*each.keys, "runner"), f"{each.subject}: {problem}")
        return
    is_slurm_by_cli = runner.module == "cli" and each.params.get("job_plugin") == "Slurm"
    kind = "slurm" if is_slurm_by_cli else runner.backend_type
    if kind and runner.module != "drmaa":  # which may lead to any scheduler
        with conf.noting((*each.keys, "params"), each.subject, "warning"):
            for key, doubt in translate(TYPES[kind](), each.params).doubts.items():
                raise InputError(doubt, key)


def _check_rules(conf: JobConf, each: Environment) -> None:
    valid: list[ResubmitRule] = []
    for position, rule in each.rules.items():
        keys, subject = (*each.keys, "resubmit", position), f"{each.subject}, rule {position + 1}"
        if rule.destination and not rule.environment:
            wrong, right = ("environment", "destination") if conf.is_xml else ("destination", "environment")
            problem = f"Galaxy ignores `{wrong}` here, and retries the job where it was; write `{right}`"
            conf.note("warning", (*keys, "destination"), f"{subject}: {problem}")
        _check_target(conf, (*keys, "environment"), subject, rule.environment or rule.destination)
        with conf.noting(keys, subject):
            for key, text in (("condition", rule.condition), ("delay", rule.delay)):
                with under(key):
                    if text:
                        check_expression(text)
            if each.is_dynamic:
                problem = "Galaxy never fires a dynamic destination's rules; put it in what the function returns"
                conf.note("warning", keys, f"{subject}: {problem}")
            elif "tool_timelimit_reached" not in rule.condition:  # which for us never holds
                valid.append(ResubmitRule(condition=rule.condition.strip() or "any_failure"))
                if why := reachability.why_never(valid, len(valid) - 1, _NO_CEILING):
                    conf.note("warning", keys, f"{subject}: it can never fire: {why}; change, move or remove it")


def _check_functions(conf: JobConf) -> None:
    users: dict[str, list[tuple[Environment, str]]] = {}
    for each in conf.environments.values():
        if function := function_of(conf, each):
            users.setdefault(function[0], []).append((each, function[1]))
    for package, wanted in users.items():
        modules = modules_of(conf, package)
        if modules is None:
            problem = f"the package {package!r} is not found, so its functions may be missing"
            names = ", ".join(dict.fromkeys(name for _, name in wanted))
            conf.note("warning", wanted[0][0].keys, f"{problem} ({names}); put the folder that has it on PYTHONPATH")
            continue
        known = {name for module in modules for name in module.names}
        for each, name in wanted:
            with conf.noting(each.keys, each.subject):
                if not known & {name, "*"}:
                    raise InputError(f"no module of {package!r} has a function {name!r}; {suggest(name, known)}")
                home = next((module for module in modules if name in module.names), None)
                for argument in unmet_arguments(home, name, each) if home else ():
                    raise InputError(f"{name} takes {argument!r}, which Galaxy does not give; add it as a param")


def _check_loops(conf: JobConf) -> None:
    """Galaxy has no ceiling on attempts. A loop is told once, at its first rule."""
    told: set[Keys] = set()
    for failure in FAILURES:
        fired: dict[str, Keys] = {}
        leads_to: dict[str, set[str]] = {}
        for each in conf.environments.values():
            for position, rule in () if each.is_dynamic else each.rules.items():
                if holds_for_ever(rule.condition, failure):
                    fired[each.id] = (*each.keys, "resubmit", position)
                    leads_to[each.id] = (
                        {m.id for m in conf.members(rule.environment)} if rule.environment else {each.id}
                    )
                    break
        reach = {name: _reachable(name, leads_to) for name in leads_to}
        for name, keys in fired.items():
            if name in reach[name] and keys not in told:
                circle = [other for other in fired if other in reach[name] and name in reach[other]]
                told.update(fired[other] for other in circle)
                problem = f"a job that keeps failing with {failure} loops for ever through {', '.join(circle)}"
                conf.note("warning", keys, f"destination {name!r}: {problem}; bound it, as with `and attempt <= 3`")


def _reachable(start: str, leads_to: dict[str, set[str]]) -> set[str]:
    seen: set[str] = set()
    new = leads_to[start]
    while new:
        seen |= new
        new = {further for name in new for further in leads_to.get(name, ())} - seen
    return seen
