"""The three kinds of log, and telling them apart."""

import re

from fastlimit.cli.fields import Wanted
from fastlimit.cli.formats.access import AccessLog
from fastlimit.cli.formats.base import Format
from fastlimit.cli.formats.delimited import Csv
from fastlimit.cli.formats.json_lines import JsonLines, objects_in
from fastlimit.cli.source import Block
from fastlimit.cli.terminal import Failure, shorten

_SAMPLE_LINES = 500


def detect(block: Block, wanted: Wanted) -> Format:
    """The format that fits most of a log's first block."""
    if re.match(r"\s*(\[\s*\{|\{\s*\n)", block.text):
        raise Failure("it is one JSON document, and a log needs an object on each line, as `jq -c '.[]'` writes")
    table = Csv.find(block, wanted)
    if table and wanted.recognises(table.fields) == 2:
        return table
    lines = block.lines.filter(block.lines.str.contains(r"\S"))
    sample = lines.gather_every(len(lines) // _SAMPLE_LINES + 1)
    objects, requests = list(objects_in(sample)), AccessLog.count(sample)
    if len(objects) > requests:
        return JsonLines(objects)
    if requests:
        return AccessLog()
    if table and sample.str.contains(table.delimiter, literal=True).sum() > len(sample) / 2:
        return table
    raise Failure(
        "it is not an nginx or Apache access log, JSON with an object on each line, or CSV with a header. "
        f"It begins: {shorten(lines[0].strip())}"
    )
