"""Reading Galaxy's job_conf, finding its faults, and converting it to a config. None of it needs Galaxy."""
