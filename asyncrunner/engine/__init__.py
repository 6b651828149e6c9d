"""The asyncio shell around the lifecycle: it stores each change, then does what the job's new step calls for."""
