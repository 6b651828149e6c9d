"""Many attempts in one scheduler job."""
