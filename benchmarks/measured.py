"""The time and the memory of a whole command."""

import subprocess
import sys

# A small process starts the command, since a child's peak counts its parent's size at the fork.
_STARTER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def measured(*command: object) -> tuple[float, float]:
    """Return the seconds and the peak megabytes."""
    seconds, megabytes = subprocess.check_output([sys.executable, "-c", _STARTER, *map(str, command)]).split()
    return float(seconds), float(megabytes)
