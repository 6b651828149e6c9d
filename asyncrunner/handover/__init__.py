"""How the processes that use one state folder agree on its runner, and hand it their jobs."""
