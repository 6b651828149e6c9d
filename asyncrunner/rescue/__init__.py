"""The front end for failed jobs that were submitted by other means. It makes ordinary jobs that rerun them."""
