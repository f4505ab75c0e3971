"""File systems of the tests' own."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def mounted(kind, directory, options="defaults"):
    """ramfs has no fallocate, so there a table takes its space as it does on macOS."""
    if kind == "overlay":
        with tempfile.TemporaryDirectory(dir="/dev/shm") as layers:
            names = "lowerdir", "upperdir", "workdir"
            for name in names:
                Path(layers, name).mkdir()
            with _mounted(kind, directory, ",".join(f"{name}={layers}/{name}" for name in names)):
                yield directory
    else:
        with _mounted(kind, directory, options):
            yield directory


@contextmanager
def _mounted(kind, directory, options):
    if subprocess.run(["mount", "-t", kind, "-o", options, kind, directory], capture_output=True).returncode:
        pytest.skip(f"needs the right to mount {kind}")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)
