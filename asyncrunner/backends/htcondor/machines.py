"""Whether a pool has a machine for a request. HTCondor takes a job that fits none, and leaves it idle for ever."""

from collections.abc import Collection

from asyncrunner.model.resources import Resources

NO_MACHINE = "no machine in the pool is large enough"
_FIELDS = ("gpus", "cores", "disk_mb", "memory_mb")  # what a job can least do without comes first


def shortfall(request: Resources, machines: Collection[Resources]) -> Resources | None:
    """The closest machine's amount of each resource that it lacks. None if a machine fits, or none is known."""
    asked = {field: getattr(request, field) or 0 for field in _FIELDS}
    offers = [{field: min(amount, getattr(machine, field)) for field, amount in asked.items()} for machine in machines]
    if not offers or asked in offers:
        return None
    nearest = max(offers, key=lambda offer: list(offer.values()))
    return Resources(**{field: amount for field, amount in nearest.items() if amount < asked[field]})
