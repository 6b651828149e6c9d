"""Attempts that supervisors take from a queue folder: what the local backend and bundles share."""
