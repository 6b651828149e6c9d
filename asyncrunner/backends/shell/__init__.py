"""Code shared by the schedulers that run shell scripts and are driven by commands."""
