"""Python functions as jobs: a concurrent.futures Executor."""
