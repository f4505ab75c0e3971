"""The store for a host's processes."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from fastlimit._core import SharedTable, now_ns
from fastlimit.backend import Backend
from fastlimit.clock import ManualClock, reader
from fastlimit.errors import StoreError
from fastlimit.policies import Policy, identity
from fastlimit.shared import files
from fastlimit.shared.format_1 import OldFile
from fastlimit.store import Store
from fastlimit.table import DEFAULT_MAX_BYTES, HOOKS, TableBackend, WhenFull, check_table_options

_log = logging.getLogger("fastlimit")

Policies = tuple[Policy, ...]
Bookmark = tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True)
class SharedStore(Store):
    """State for all of one user's processes on a host, in a file for each name. It outlives them.

    Limiters of one directory and name share the counts of the policies that they have in common. `max_bytes` and
    `when_full` are as for MemoryStore, but a file keeps the `max_bytes` that it was created with.
    """

    directory: str | os.PathLike[str]
    max_bytes: int = DEFAULT_MAX_BYTES
    when_full: WhenFull = "deny"

    _spans_processes = True

    def __post_init__(self) -> None:
        check_table_options(self.max_bytes, self.when_full)
        files.check_platform()
        if not os.fspath(self.directory):
            raise ValueError("a SharedStore's directory must not be empty")
        # It is made absolute, so that a process with another working directory finds the same files.
        object.__setattr__(self, "directory", str(Path(self.directory).expanduser().absolute()))

    def _open(
        self, policies: Policies, name: str | None, clock: ManualClock | None, bookmark: Bookmark = ()
    ) -> Backend:
        """A file of format 1 served one name and set of kinds, each with its own secrets, so only the first of a name
        can become that name's file. Any other gets a file of its own."""
        assert name
        old_digest = identity(name, policies)
        old, origin = self._path(name, old_digest), old_digest[:16]
        attach = partial(self._attach, policies, name, clock, bookmark, old_digest)
        with _explained(self._path(name, _digest(name))):
            files.make_directory(Path(self.directory))
        if not os.path.lexists(self._path(name, _digest(name, origin))):
            table, replaces = attach(_digest(name))
            if replaces == origin or not os.path.lexists(old):
                return TableBackend(table, clock, spans_processes=True)
        return TableBackend(attach(_digest(name, origin))[0], clock, spans_processes=True)

    def _for_copy(self, backend: Backend) -> tuple[Policies, Store]:
        assert isinstance(backend, TableBackend)
        assert isinstance(backend.table, SharedTable)
        policies, bookmark = backend.table.bookmark
        return policies, _Bookmarked(self, bookmark)

    def _path(self, name: str, digest: bytes) -> Path:
        readable = re.sub(r"[^A-Za-z0-9]+", "_", name[:64])  # only a hint to people; the digest tells files apart
        return Path(self.directory, f"{readable}-{digest[:16].hex()}.fastlimit")

    def _attach(
        self,
        policies: Policies,
        name: str,
        clock: ManualClock | None,
        bookmark: Bookmark,
        old_digest: bytes,
        digest: bytes,
    ) -> tuple[SharedTable, bytes]:
        """The table, and the digest of the file of format 1 that it replaces."""
        path, old = self._path(name, digest), self._path(name, old_digest)
        if not os.path.lexists(path) and os.path.lexists(old):
            with _explained(old), open(files.open_private(old), "rb") as file:
                source = OldFile(file.fileno(), old_digest, policies)
                _migrate(source, path, digest, policies, max(reader(clock)(), source.last_used))
        with _explained(path):
            if not os.path.lexists(path):
                files.create(path, partial(_fill, policies, None, digest, self.max_bytes, old_digest, None))
            table = SharedTable(policies, clock, self.when_full == "allow", str(path), HOOKS, digest)
            boot, lead = files.boot(), files.namespace_offset()
            max_bytes, origin = table.attach(files.open_private(path), boot, lead, now_ns(), bookmark)
        if max_bytes != self.max_bytes:
            _log.warning("%s keeps max_bytes=%d; to change that, stop its processes and remove it", path, max_bytes)
        return table, origin


@dataclass(frozen=True, slots=True)
class _Bookmarked(Store):
    """The store of a pickled limiter, whose copies follow the updates that the original does."""

    store: SharedStore
    bookmark: Bookmark

    _spans_processes = True

    def _open(self, policies: Policies, name: str | None, clock: ManualClock | None) -> Backend:
        assert name
        inode = 0
        with suppress(OSError):
            inode = self.store._path(name, _digest(name)).lstat().st_ino
        return (_open_once if inode else _open_once.__wrapped__)(self, policies, name, clock, inode)

    def _for_copy(self, backend: Backend) -> tuple[Policies, Store]:
        return self.store._for_copy(backend)


@lru_cache(maxsize=32)
def _open_once(copy: _Bookmarked, policies: Policies, name: str, clock: ManualClock | None, inode: int) -> Backend:
    """A pool's worker unpickles its limiter for every task, and should not map and check the whole file each time."""
    return copy.store._open(policies, name, clock, copy.bookmark)


def _digest(name: str, origin: bytes = b"") -> bytes:
    return hashlib.sha256(b"format 2:%b:%b" % (origin.hex().encode(), name.encode("utf-8", "surrogatepass"))).digest()


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise StoreError(
            f"cannot use {path}: {error}. Choose another directory or name; or stop the processes that use "
            "this file and remove it, which forgets its counts."
        ) from None
    except OSError as error:
        raise StoreError(f"cannot open {path}: {error}") from error


def _fill(
    policies: Policies,
    clock: ManualClock | None,
    digest: bytes,
    max_bytes: int,
    origin: bytes,
    inherited: tuple[bytes, int, int, int] | None,
    draft: str,
    descriptor: int,
) -> SharedTable:
    table = SharedTable(policies, clock, False, draft, HOOKS, digest)
    table.create(descriptor, max_bytes, origin, inherited)
    return table


class _TooSmall(Exception):
    pass


def _migrate(source: OldFile, path: Path, digest: bytes, policies: Policies, now: int) -> None:
    """Copy the counts into a new file, which is made larger if they need that. The old file is only read."""

    def fill(max_bytes: int, draft: str, descriptor: int) -> SharedTable:
        clock = ManualClock()  # Nothing is idle at time 0, so nothing is dropped or merged by its age.
        table = _fill(source.policies, clock, digest, max_bytes, source.digest, source.inherited, draft, descriptor)
        if not all(table.restore(*state) for state in source.states()):
            raise _TooSmall
        clock.advance(ns=now)
        table.update(policies)
        return table

    for doublings in range(5):
        with suppress(_TooSmall):
            return files.create(path, partial(fill, min(source.max_bytes << doublings, 2**40)))
    raise OSError("there is no room for a copy of it in the present format")
