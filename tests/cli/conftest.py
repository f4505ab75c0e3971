"""The command runs in another process, which keeps Polars' threads and signal handler away from the other tests."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest


class Done(NamedTuple):
    status: int
    out: str
    err: str


def _invoke(directory, arguments, stdin, constants):
    from click.testing import CliRunner

    from fastlimit.cli.commands import fastlimit

    os.chdir(directory)
    with ExitStack() as stack:
        for name, value in constants.items():
            stack.enter_context(mock.patch(f"fastlimit.cli.{name}", value))
        result = CliRunner(env={"COLUMNS": "100"}).invoke(fastlimit, arguments, stdin, catch_exceptions=False)
    return Done(result.exit_code, result.stdout, result.stderr)


@pytest.fixture(scope="package")
def worker():
    if not find_spec("polars"):
        pytest.skip("replay needs Polars, which has no wheel for free-threaded Python")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


class Replay:
    def __init__(self, worker, directory: Path):
        self.worker, self.directory = worker, directory
        self.constants = {}  # to patch, so that a small log can reach a limit or span blocks

    def run(self, *arguments, stdin=None):
        return self.worker.submit(_invoke, self.directory, ["replay", *arguments], stdin, self.constants).result()

    def on(self, log, *arguments):
        (self.directory / "log").write_bytes(log if isinstance(log, bytes) else log.encode())
        return self.run("log", *arguments)

    def json(self, log, *arguments):
        done = self.on(log, *arguments, "--json")
        assert (done.status, done.err) == (0, "")
        return json.loads(done.out)

    def clients(self, log, *arguments):
        """The requests of each of up to five clients."""
        (limit,) = self.json(log, "0/second", *arguments)["limits"]
        return {hit["client"]: hit["requests"] for hit in limit["hardest_hit"]}

    def error(self, log, *arguments):
        done = self.on(log, *arguments)
        assert (done.status, done.out) == (1, "")
        return done.err


@pytest.fixture
def replay(worker, tmp_path):
    return Replay(worker, tmp_path)
