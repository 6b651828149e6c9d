"""Snakemake finds an executor by the name of this package."""

from asyncrunner.snakemake.plugin import Executor, ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
