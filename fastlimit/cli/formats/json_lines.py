"""An object on each line. A nested field is named by its path, as in `request.client_ip`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import NamedTuple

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


class Field(NamedTuple):
    path: tuple[str, ...]
    is_list: bool  # If so, its last item counts.

    @property
    def json_path(self) -> str:
        steps = "".join(f"[{json.dumps(name, ensure_ascii=False)}]" for name in self.path)
        return f"${steps}[-1]" if self.is_list else f"${steps}"


class JsonLines:
    def __init__(self, sample: Iterable[dict[str, object]]) -> None:
        self.known: dict[str, Field] = {}
        for item in sample:
            self._learn(item, ())
        self.fields = list(self.known)

    def _learn(self, value: object, path: tuple[str, ...]) -> None:
        """A field that is always empty is left out, so that the next of the usual names is tried."""
        if isinstance(value, dict):
            if len(path) < _MAX_DEPTH:
                for name, inner in value.items():
                    self._learn(inner, (*path, name))
        elif value not in (None, "", "-") and len(self.known) < MAX_FIELDS:
            self.known.setdefault(".".join(path), Field(path, isinstance(value, list)))

    def read(self, blocks: Iterable[Block], chosen: dict[str, str]) -> Iterator[pl.DataFrame]:
        return in_threads(partial(_parse, {role: self.known[name] for role, name in chosen.items()}), blocks)


def _parse(fields: dict[str, Field], lines: pl.DataFrame) -> pl.DataFrame:
    """Decoding a whole block is three times quicker than matching each field, but one odd line makes it fail."""
    text = pl.col("text")
    is_tidy = lines.select((text.str.starts_with("{") & text.str.ends_with("}")).all()).item()
    if is_tidy and not any(field.is_list for field in fields.values()):
        with suppress(pl.exceptions.PolarsError):
            rows = lines["text"].str.json_decode(_shape([field.path for field in fields.values()]))
            if len(rows) == len(lines):
                cells = {role: reduce(lambda at, name: at.struct[name], f.path, rows) for role, f in fields.items()}
                return lines.with_columns(**cells)
    return lines.with_columns(**{role: text.str.json_path_match(field.json_path) for role, field in fields.items()})


def _shape(paths: list[tuple[str, ...]]) -> pl.DataType:
    if () in paths:
        return pl.String()
    return pl.Struct({path[0]: _shape([other[1:] for other in paths if other[0] == path[0]]) for path in paths})
