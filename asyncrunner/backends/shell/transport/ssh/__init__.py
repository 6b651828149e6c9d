"""Commands on another host. `transport` runs them on a `Connection`, which one of the two clients has made.

A login that may ask questions is made by a `master` process, so that it outlives the command that was typed.
"""
