"""Times a command from a new process to its first result, with its peak memory."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

# A process inherits its parent's peak memory, so the command is started from a small intermediate process.
LAUNCHER = """
import json, os, subprocess, sys, time
start = time.perf_counter()
process = subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
seconds = [time.perf_counter() - start for line in process.stdout if sys.argv[1] in line][0]
print(json.dumps([seconds, os.wait4(process.pid, 0)[2].ru_maxrss / 1024]))
"""


def measure_cold_start(
    commands: dict[str, list], image: str, rounds: int, working_directory: Path, environment: dict
) -> None:
    """Print the median time to the first result and the peak memory of each of `commands`, over `rounds` rounds.

    Each runs in `working_directory` with the variables `environment`. Its first result is the first output line that
    contains `image`. An uncounted round warms the caches.
    """
    measurements = {name: [] for name in commands}
    for _ in range(1 + rounds):
        for name, command in commands.items():
            launch = [sys.executable, "-c", LAUNCHER, image, *command]
            measurements[name].append(
                json.loads(subprocess.check_output(launch, cwd=working_directory, env=environment))
            )
    print("\n| From a new process | First result, s | Peak memory, MB |\n|---|---|---|")
    for name, rows in measurements.items():
        print("| {} | {:.2f} | {:.0f} |".format(name, *np.median(rows[1:], axis=0)))
