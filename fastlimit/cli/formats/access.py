"""The common and combined formats of nginx and Apache, with anything before or after."""

from collections.abc import Iterable, Iterator

import polars as pl

from fastlimit.cli.formats.base import in_threads
from fastlimit.cli.source import Block

_QUOTED = r'(?:[^"\\]|\\.)*'
_HEAD = (
    r'^(?:[^{"][^"]*? )??'  # a virtual host, or what syslog or Docker puts in front
    r'(?<address>[^ ,"]+(?:, ?[^ ,"]+)*)'
    r' (?:- (?<user>""|[^"]*?)|[^ "]+ [^ "]+)'  # A user's name may have spaces, unless identd gave a name too.
    r" +\[(?<time>[0-9][^\]]+)\]"
)
_TAIL = (
    rf'(?: "(?:[A-Z]+ (?<path>[^ ?"\\]*))?{_QUOTED}"'
    rf'(?: \S+ \S+ "{_QUOTED}" "(?<agent>{_QUOTED})"'
    r'(?: "(?<forwarded>[^"]*)")?)?)?'
)
_HEAD_FIELDS = "address", "user", "time"


class AccessLog:
    def __init__(self) -> None:
        self.fields = [*_HEAD_FIELDS, "path", "agent", "forwarded"]

    @staticmethod
    def count(lines: pl.Series) -> int:
        return int(lines.str.contains(_HEAD).sum())

    def read(self, blocks: Iterable[Block], chosen: dict[str, str]) -> Iterator[pl.DataFrame]:
        needs_tail = not set(chosen.values()).issubset(_HEAD_FIELDS)  # Matching it takes most of the time.
        groups = pl.col("text").str.extract_groups(_HEAD + _TAIL if needs_tail else _HEAD)
        cells = {role: pl.col("groups").struct[field] for role, field in chosen.items()}
        return in_threads(lambda lines: lines.with_columns(groups=groups).select("number", "text", **cells), blocks)
