"""One stage for each step of a job."""
