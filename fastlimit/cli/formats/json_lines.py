"""An object on each line. A nested field is named by its path, as in `request.client_ip`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress

import polars as pl

from fastlimit.cli.fields import MAX_FIELDS
from fastlimit.cli.formats.base import in_threads
from fastlimit.cli.source import Block

_MAX_DEPTH = 8


def objects_in(lines: Iterable[str]) -> Iterator[dict[str, object]]:
    for line in lines:
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(line), dict):
                yield value


class JsonLines:
    def __init__(self, sample: Iterable[dict[str, object]]) -> None:
        self.paths: dict[str, str] = {}  # in JSONPath
        for item in sample:
            self._learn(item, ())
        self.fields = list(self.paths)

    def _learn(self, value: object, path: tuple[str, ...]) -> None:
        """A field that is always empty is left out, so that the next of the usual names is tried."""
        if isinstance(value, dict):
            if len(path) < _MAX_DEPTH:
                for name, inner in value.items():
                    self._learn(inner, (*path, name))
        elif value not in (None, "", "-") and len(self.paths) < MAX_FIELDS and ".".join(path) not in self.paths:
            steps = "".join(f"[{json.dumps(name, ensure_ascii=False)}]" for name in path)
            self.paths[".".join(path)] = f"${steps}[-1]" if isinstance(value, list) else f"${steps}"

    def read(self, blocks: Iterable[Block], chosen: dict[str, str]) -> Iterator[pl.DataFrame]:
        cells = {role: pl.col("text").str.json_path_match(self.paths[field]) for role, field in chosen.items()}
        return in_threads(lambda lines: lines.with_columns(**cells), blocks)
