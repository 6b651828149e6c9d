"""Galaxy's ways of saying things: a destination's params, rule functions, and job_conf files."""
