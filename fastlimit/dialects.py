"""What to write in place of another library's way to spell a limit.

These are not read, since each says more than a rate string can: a burst, or a kind of window.
"""

import math
import re
from collections.abc import Callable

_WHOLE = r"[0-9][0-9_]{0,15}"
_NUMBER = rf"{_WHOLE}(?:\.[0-9]{{1,9}})?"
_RATE = rf"(?P<rate>{_NUMBER} ?r?(?: ?/ ?| per )[0-9]{{0,9}} ?[a-z]{{1,12}})"
_PRODUCT = rf"{_WHOLE}(?: ?\* ?{_WHOLE}){{0,5}}"
_UNITS = {"s": "second", "m": "minute", "h": "hour", "d": "day"}


def _nginx(text: str) -> str | None:
    """Its `burst` counts the requests beyond the first, and they wait their turn unless it says `nodelay`."""
    rate = re.search(rf"\b{_NUMBER}r/[sm]\b", text)
    if not rate or not re.search(r"\b(rate=|burst=|nodelay)", text):
        return None
    size = (_setting(text, "burst") or 0) + 1
    if size == 1 or "nodelay" in text:
        return f"for nginx's limit, write TokenBucket({rate[0]!r}, burst={size})"
    return f"for nginx's limit, write LeakyBucket({rate[0]!r}, capacity={size})"


def _burst(text: str) -> str | None:
    match = re.search(rf"(?:^|[;|] ?|, ){_RATE}[ ,;]+burst[ =:]+(?P<burst>[0-9]{{1,13}})\b", text)
    return (
        match and f"a burst belongs to a bucket, so write TokenBucket({match['rate']!r}, burst={int(match['burst'])})"
    )


def _express(text: str) -> str | None:
    count, milliseconds = _setting(text, "limit|max"), _setting(text, "windowms")
    if count is None or not milliseconds:
        return None
    return f"for express-rate-limit's, write FixedWindow('{count}/{milliseconds / 1000:.15g} seconds')"


def _rack_attack(text: str) -> str | None:
    count, period = _setting(text, "limit"), _setting(text, "period")
    if count is None or not period:
        return None
    unit = re.search(r"period\b[^,]{1,40}\.(second|minute|hour|day|week)s?\b", text)
    rate = f"{count}/{period} {unit[1] if unit else 'second'}{'s' * (period > 1)}"
    return f"for Rack::Attack's limit, write FixedWindow({rate!r}, aligned=True)"


def _shorthand(text: str) -> str | None:
    """`10 rps`, or `1000-H` as Go's ulule/limiter has it."""
    match = re.fullmatch(rf"({_WHOLE}) ?(?:[rq]p|-)([smhd])", text)
    return match and f"write '{match[1]}/{_UNITS[match[2]]}'"


def _bare_count(text: str) -> str | None:
    if not re.fullmatch(_NUMBER, text):
        return None
    return f"expected a count and a period; where Celery or nginx has a bare number, write '{text}/second'"


def _no_limit(text: str) -> str | None:
    if text not in ("none", "unlimited", "off"):
        return None
    return "to switch a limiter off, keep its rate and give it store='null://'"


def _setting(text: str, names: str) -> int | None:
    """The value in `name: 15 * 60`, `name=900` or `"name" => 900`."""
    match = re.search(rf"\b(?:{names})['\"]? ?(?::|=>?) ?({_PRODUCT})(?![0-9_e]|\.[0-9]| ?[-+*/])", text)
    return math.prod(int(factor.replace("_", "")) for factor in match[1].split("*")) if match else None


_DIALECTS: tuple[Callable[[str], str | None], ...] = (
    _nginx,
    _burst,
    _express,
    _rack_attack,
    _shorthand,
    _bare_count,
    _no_limit,
)


def advice_for(text: str) -> str | None:
    words = " ".join(text.lower().split())
    return next(filter(None, (dialect(words) for dialect in _DIALECTS)), None)
