"""python -m checks.model: explore every interleaving of each scene, then find a fault without each safeguard."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

MODEL = Path(__file__).with_name("slots.pml").absolute()


class Scene(NamedTuple):
    callers: int
    sweeps: int
    updaters: int
    ticks: int


SOUND = [Scene(2, 2, 0, 2), Scene(2, 0, 1, 2), Scene(1, 0, 2, 3), Scene(1, 2, 1, 2), Scene(1, 1, 2, 1)]

# Each safeguard, and one of those scenes in which it matters.
SAFEGUARDS = {
    "GENERATION_TAG": SOUND[0],
    "FREEZING": SOUND[0],
    "SECOND_IDLE_CHECK": SOUND[0],
    "CLOCK_UNDER_LOCK": SOUND[0],
    "SECOND_READING": SOUND[0],
    "VERSION_TAG": SOUND[1],
    "SINCE_CHECK": SOUND[1],
    "CONVERTED_CHECK": SOUND[1],
    "VERSION_RECHECK": SOUND[2],
    "CONVERT_ALL": SOUND[2],
}


def explore(scene, without=None):
    """Returns the number of states, and the first error if there is one."""
    defines = [f"-D{name.upper()}={value}" for name, value in scene._asdict().items()]
    with tempfile.TemporaryDirectory() as directory:
        for command in (
            ["spin", "-a", *defines, f"-DWITHOUT={without or 0}", MODEL],
            # Partial-order reduction has nothing to add to the model's own atomic steps.
            ["cc", "-O0" if without else "-O1", "-w", "-DSAFETY", "-DNOREDUCE", "-DMEMLIM=4096", "pan.c", "-o", "pan"],
            ["./pan", "-n", "-b", "-w24"],  # -b: a search that is cut short is an error
        ):
            done = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
            if done.returncode or "MEMLIM bound" in done.stdout or "out of memory" in done.stdout:
                sys.exit(done.stdout + done.stderr)
    error = re.search(r"^pan:1: (.*)", done.stdout, re.MULTILINE)
    if not error and ("errors: 0" not in done.stdout or "Search not completed" in done.stdout):
        sys.exit(done.stdout)
    return int(float(re.search(r"(\S+) states, stored", done.stdout)[1])), error and error[1]


def main():
    passed = True
    for scene in SOUND:
        states, error = explore(scene)
        print(f"{scene}: {states:,} states, {f'FAULT: {error}' if error else 'no fault'}", flush=True)
        passed &= not error
    for safeguard, scene in SAFEGUARDS.items():
        states, error = explore(scene, safeguard)
        found = bool(error) and error.startswith("assertion violated") and "array index" not in error
        print(
            f"without {safeguard}: {'a fault, as expected' if found else 'NOT FOUND'} ({states:,} states)", flush=True
        )
        passed &= found
    return passed


if __name__ == "__main__":
    sys.exit(not main())
