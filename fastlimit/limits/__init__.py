"""Importing this registers `fastlimit://` and `async+fastlimit://` as storages of the `limits` package."""

from fastlimit.limits.storages import AsyncFastlimitStorage, FastlimitStorage

__all__ = ["AsyncFastlimitStorage", "FastlimitStorage"]
