"""Printing. Text from a log or a user passes through `visible`, so that it cannot control the terminal."""

from collections.abc import Iterable, Sequence

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


class Failure(click.ClickException):
    """Ends the command with a message and no traceback."""

    def __init__(self, *lines: str) -> None:
        super().__init__("\n".join(map(visible, lines)))


def visible(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shorten(text: str, length: int = 200) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def say(text: str = "") -> None:
    Console().print(Text(visible(text)), soft_wrap=True)


def tabulate(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column names its row, and the others hold figures. A long cell folds, so that a key can be copied."""
    figures = [Column(heading, justify="right", overflow="fold") for heading in headings[1:]]
    table = Table(Column(Text(visible(headings[0])), overflow="fold"), *figures, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text(visible(cell)) for cell in row))
    Console().print(table)
