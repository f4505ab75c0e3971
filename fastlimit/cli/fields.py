"""Choosing which of a log's fields hold the time and the keys."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fastlimit.cli.terminal import Failure, shorten

MAX_FIELDS = 1000

# These are the usual names, best first, as `_plain` spells them.
_TIMES = (
    "timestamp* msec timeiso8601 time ts timelocal datetime* unix unixs* unixtime* unix[mun]s epoch* time[mun]s "
    "timeutc eventtime starttime startutc createdat asctime *timestamp date"
)
_CLIENTS = (
    "key *clientip *clientipaddress *clientaddress *remoteaddr *remoteip *remoteaddress clienthost *clientaddr "
    "ip ipaddress ipaddr sourceip srcip reqip requestip remotehost address client clientid apikey "
    "userid user username customerid customer tenantid tenant"
)


@dataclass(frozen=True)
class Wanted:
    """The fields that the user named."""

    time: str | None = None
    key: str | None = None
    names: Sequence[Sequence[str]] = ()  # each candidate's, as in "10/second per user"

    def choose(self, fields: Sequence[str]) -> dict[str, str]:
        """The field for each role: "time", "client", and the `role_of` each name."""
        time = _named(fields, self.time) if self.time else _usual(fields, _TIMES, "time", "--time")
        client = _named(fields, self.key) if self.key else _usual(fields, _CLIENTS, "client", "--key")
        chosen = {"time": time, "client": client}
        for names in self.names:
            found = {name: None if self.key and len(names) == 1 else _find(fields, name) for name in names}
            unfound = [name for name in names if not found[name]]
            if len(names) > 1 and unfound and (unfound not in (["ip"], ["client"]) or client in found.values()):
                raise _missing(f"a candidate counts per {unfound[0]}, but no field has that name", fields)
            chosen |= {role_of(name, names): found[name] or client for name in names}
        return chosen

    def recognises(self, fields: Sequence[str]) -> int:
        """How many of the time and the client are among the fields."""
        time = _find(fields, self.time) if self.time else _first(fields, _TIMES)
        client = _find(fields, self.key) if self.key else _first(fields, _CLIENTS)
        return bool(time) + bool(client)


def role_of(name: str | None, names: Sequence[str]) -> str:
    """What a policy with `per=name` counts by. `--key` overrides a name only if it is alone among `names`."""
    return "client" if name is None else f"{'only' if len(names) == 1 else 'per'} {name}"


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _find(fields: Iterable[str], name: str) -> str | None:
    alike = [field for field in fields if _plain(field) == _plain(name)]
    return name if name in alike else next(iter(alike), None)


def _first(fields: Iterable[str], patterns: str) -> str | None:
    plain = [(field, _plain(field)) for field in fields]
    return next((field for pattern in patterns.split() for field, name in plain if fnmatchcase(name, pattern)), None)


def _named(fields: Sequence[str], name: str) -> str:
    if field := _find(fields, name):
        return field
    raise _missing(f"no field is named {name!r}", fields)


def _usual(fields: Sequence[str], patterns: str, what: str, option: str) -> str:
    if field := _first(fields, patterns):
        return field
    raise _missing(f"no field has a usual name for the {what}, so name one with {option}", fields)


def _missing(problem: str, fields: Sequence[str]) -> Failure:
    return Failure(f"{problem}. Its fields are: {shorten(', '.join(fields), 1000)}")
