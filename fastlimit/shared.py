"""The store for a host's processes: the core's table in a mapped file. This module finds, creates and vets the file."""

import logging
import os
import re
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from fastlimit._checks import SECOND
from fastlimit._core import SharedTable, boot_id, now_ns, open_file
from fastlimit.backend import Backend
from fastlimit.clock import ManualClock
from fastlimit.errors import StoreError
from fastlimit.policies import Policy, identity
from fastlimit.store import Store
from fastlimit.table import DEFAULT_MAX_BYTES, HOOKS, TableBackend, WhenFull, check_table_options

_log = logging.getLogger("fastlimit")

_APP_DIRECTORIES = "/tmp/fastlimit-"
_FILE_MODE = 0o600 | stat.S_ISVTX  # systemd's cleaner of /tmp spares sticky files.


@dataclass(frozen=True, slots=True)
class SharedStore(Store):
    """State for all of one user's processes on a host, in a file for each limiter. It outlives them.

    Limiters share state if they have the same directory, name and kinds of policy. `max_bytes` and `when_full`
    are as for MemoryStore, but a file keeps the `max_bytes` that it was created with.
    """

    directory: str | os.PathLike[str]
    max_bytes: int = DEFAULT_MAX_BYTES
    when_full: WhenFull = "deny"

    _spans_processes = True

    def __post_init__(self) -> None:
        check_table_options(self.max_bytes, self.when_full)
        _check_platform()
        if not os.fspath(self.directory):
            raise ValueError("a SharedStore's directory must not be empty")
        # Absolute, so that a process with another working directory finds the same files.
        object.__setattr__(self, "directory", str(Path(self.directory).expanduser().absolute()))

    def _open(self, policies: tuple[Policy, ...], name: str | None, clock: ManualClock | None) -> Backend:
        backend = self._attach(policies, name, clock)
        if (stored := backend.policies) != policies:
            _log.warning("limiter %r changes from %s to %s, in all processes", name, list(stored), list(policies))
            backend.update(policies)
        return backend

    def _reopen(self, policies: tuple[Policy, ...], name: str | None, clock: ManualClock | None) -> Backend:
        try:
            inode = self._locate(policies, name)[0].lstat().st_ino
        except OSError:
            return self._attach(policies, name, clock)
        return _attach_once(self, policies, name, clock, inode)

    def _locate(self, policies: tuple[Policy, ...], name: str | None) -> tuple[Path, bytes]:
        assert name
        digest = identity(name, policies)
        readable = re.sub(r"[^A-Za-z0-9]+", "_", name[:64])  # only a hint to people; the digest tells files apart
        return Path(self.directory, f"{readable}-{digest[:16].hex()}.fastlimit"), digest

    def _attach(self, policies: tuple[Policy, ...], name: str | None, clock: ManualClock | None) -> Backend:
        path, digest = self._locate(policies, name)

        new_table = partial(SharedTable, policies, clock, self.when_full == "allow", str(path), HOOKS, digest)
        try:
            _make_directory(path.parent)
            if not os.path.lexists(path):
                _create(path, lambda draft: new_table().create(draft, self.max_bytes))
            try:
                table, boot, lead = new_table(), _boot(), _namespace_offset()
                max_bytes = table.attach(_open_private(path), boot, lead, now_ns())
            except ValueError as error:
                raise StoreError(
                    f"cannot use {path}: {error}. Choose another directory or name; or stop the processes that use "
                    "this file and remove it, which forgets its counts."
                ) from None
        except OSError as error:
            raise StoreError(f"cannot open {path}: {error}") from error
        if max_bytes != self.max_bytes:
            _log.warning("%s keeps max_bytes=%d; to change that, stop its processes and remove it", path, max_bytes)
        return TableBackend(table, clock, spans_processes=True)


@lru_cache(maxsize=32)
def _attach_once(
    store: SharedStore, policies: tuple[Policy, ...], name: str | None, clock: ManualClock | None, inode: int
) -> Backend:
    """A pool's worker unpickles its limiter for every task, and should not map and check the whole file each time."""
    return store._attach(policies, name, clock)


def _check_platform() -> None:
    if sys.platform not in ("linux", "darwin"):
        raise StoreError("SharedStore works only on Linux and macOS; use a RedisStore to share limits here")


def app_directory(app: str) -> Path:
    """The directory of `shared://APP`. No environment variable moves it, so a service, cron and a shell agree."""
    _check_platform()
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", app):
        raise ValueError("in 'shared://APP', APP is a word of up to 64 letters, digits, dots, hyphens and underscores")
    return Path(f"{_APP_DIRECTORIES}{os.geteuid()}-{app}")


def _make_directory(directory: Path) -> None:
    with suppress(FileExistsError):
        directory.mkdir(0o700, parents=True)
        directory.chmod(0o700)  # whatever the umask
    if re.fullmatch(f"{_APP_DIRECTORIES}[0-9]+-[^/]+", str(directory)):
        _check_private(directory)
    for step in (directory, *directory.parents):
        status = step.lstat()
        if stat.S_ISLNK(status.st_mode) and status.st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{step} is another user's symbolic link")


def _check_private(directory: Path) -> None:
    """Anyone can make a directory in /tmp, and so could have made this one first."""
    status = directory.lstat()
    # Kubernetes' fsGroup opens a volume's directories to the pod's own group, and marks them set-group-ID.
    others = 0o007 if status.st_mode & stat.S_ISGID else 0o077
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & others:
        raise PermissionError(f"{directory} is another user's, is open to others, or is not a directory")


def _create(path: Path, fill: Callable[[int], None]) -> None:
    """The file appears whole or not at all, and of those who race to create it, one wins."""
    descriptor, draft = tempfile.mkstemp(".draft", path.name, path.parent)
    try:
        _protect(descriptor)
        fill(descriptor)
        os.fsync(descriptor)
        with suppress(FileExistsError, FileNotFoundError):  # another won, and may have removed this draft
            os.link(draft, path)
        for left in path.parent.glob(f"{path.name}*.draft"):  # by any who were killed here
            with suppress(OSError):
                left.unlink()
    finally:
        os.close(descriptor)
        Path(draft).unlink(missing_ok=True)


def _open_private(path: Path) -> int:
    if not stat.S_ISREG(path.lstat().st_mode):
        raise ValueError("it is a symbolic link, or not a regular file")
    descriptor = open_file(os.fsencode(path))
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid():
            raise ValueError(f"it belongs to another user (uid {status.st_uid})")
        if status.st_mode & 0o007:
            raise ValueError("other users have access to it, so its mode must be set back to 600")
        if stat.S_IMODE(status.st_mode) != _FILE_MODE:  # Kubernetes' fsGroup makes it 660 whenever a pod starts.
            _protect(descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _protect(descriptor: int) -> None:
    os.fchmod(descriptor, 0o600)
    with suppress(OSError):  # Some systems keep the sticky bit for root.
        os.fchmod(descriptor, _FILE_MODE)


def _boot() -> int:
    return uuid.UUID(boot_id()).int % 2**64


def _namespace_offset() -> int:
    """How far this time namespace's uptime is ahead of the host's, modulo 2**64."""
    with suppress(FileNotFoundError):  # a system without time namespaces
        for clock, seconds, ns in map(str.split, Path("/proc/self/timens_offsets").read_text().splitlines()):
            if clock in ("boottime", "7"):
                return (int(seconds) * SECOND + int(ns)) % 2**64
    return 0
