"""The schedulers, behind one contract (base.py). Each is imported only when it is used."""

from asyncrunner.backends.registry import create, read_params

__all__ = ["create", "read_params"]
