"""Limits shared among a host's processes, through a table in a mapped file."""

from fastlimit.shared.store import SharedStore

__all__ = ["SharedStore"]
