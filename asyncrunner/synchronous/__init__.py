"""What the front ends share whose callers have no event loop: Executor, and the plug-ins for Snakemake and submitit."""
