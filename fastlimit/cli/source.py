"""A log's text, a block of whole lines at a time."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

import polars as pl
import webencodings
from xopen import xopen

from fastlimit.cli.terminal import Failure

MAX_LINE = 2**20  # bytes
BLOCK = 2**22  # characters


@dataclass
class Block:
    text: str  # with a newline between its lines, and none after the last
    start: int  # the number of its first line

    @cached_property
    def lines(self) -> pl.Series:
        return pl.Series([self.text]).str.split("\n")[0]  # type: ignore[no-any-return]


def blocks(file: BinaryIO) -> Iterator[Block]:
    start = 1
    for text in _texts(file):
        block = Block(text.removesuffix("\n").replace("\N{BYTE ORDER MARK}", ""), start)
        if (too_long := (block.lines.str.len_bytes() > MAX_LINE).arg_true()).len():
            raise Failure(f"line {start + too_long[0]:,} is longer than {MAX_LINE // 2**20} MiB")
        yield block
        start += len(block.lines)


def _peekable(file: Any) -> io.BufferedReader:
    return io.BufferedReader(file)


def _texts(file: BinaryIO) -> Iterator[str]:
    try:
        data = _peekable(xopen(_peekable(file), "rb", threads=0))
        _, encoding = webencodings.decode(data.peek()[:4], "utf-8")
        with io.TextIOWrapper(data, encoding.codec_info.name, errors="backslashreplace") as stream:
            while text := stream.read(BLOCK):
                yield text + stream.readline(MAX_LINE + 1)
    except Exception as error:  # Each decompressor has errors of its own.
        raise Failure(f"cannot read it: {error}") from error
