"""The front end for sbatch scripts. It reads a call as sbatch would, and makes ordinary jobs of it."""
