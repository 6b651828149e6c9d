"""A Snakemake job is one rule's, or a group of such jobs that run in one allocation."""

from typing import Any


def members(job: Any) -> list[Any]:
    return list(job) if job.is_group() else [job]
