"""What the formats share."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import polars as pl

from fastlimit.cli.source import Block

_THREADS = 3


class Format(Protocol):
    fields: list[str]

    def read(self, blocks: Iterable[Block], chosen: dict[str, str]) -> Iterator[pl.DataFrame]:
        """Tables with each line's `number` and `text`, and for each role the chosen field, as text or null."""


def numbered(block: Block) -> pl.DataFrame:
    return pl.DataFrame({"text": block.lines}).with_row_index("number", block.start)


def in_threads(parse: Callable[[pl.DataFrame], pl.DataFrame], blocks: Iterable[Block]) -> Iterator[pl.DataFrame]:
    """Parse a few blocks while the next is read. Reading stays in this thread, where Ctrl-C can end it."""
    parsing: deque[Future[pl.DataFrame]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for block in blocks:
            parsing.append(pool.submit(parse, numbered(block)))
            if len(parsing) > _THREADS:
                yield parsing.popleft().result()
        yield from (future.result() for future in parsing)
