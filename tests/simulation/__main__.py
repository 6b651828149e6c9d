"""python -m tests.simulation FIRST_SEED COUNT

Every fourth seed has bundles.
"""

import os
import signal
import sys
import traceback
from collections import Counter
from functools import partial
from tempfile import TemporaryDirectory

from tests.simulation import bundles, promises
from tests.simulation.world import World


def give_up(seed, _signal, frame):
    """A loop that never waits keeps the virtual clock from reaching its limit."""
    traceback.print_stack(frame)
    print(f"seed {seed}: it never ends", flush=True)
    os._exit(1)


first, count = map(int, sys.argv[1:])
totals = Counter(seeds=count, broken=0)
with TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
    for seed in range(first, first + count):
        world, check = (bundles.BundleWorld, bundles.check) if seed % 4 == 1 else (World, promises.check)
        world = world(seed, folder)
        signal.signal(signal.SIGALRM, partial(give_up, seed))
        signal.alarm(120)
        try:
            check(world.run())
        except Exception:
            totals["broken"] += 1
            print(f"seed {seed}: {traceback.format_exc(-2)}", flush=True)
        totals.update(crashes=world.crashes, attempts=len(world.slurm.runs), forgotten=len(world.slurm.forgotten))
print(", ".join(f"{number:,} {what}" for what, number in totals.items()))
sys.exit(bool(totals["broken"]))
