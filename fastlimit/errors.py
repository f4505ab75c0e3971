"""The errors that are fastlimit's own. Bad arguments raise TypeError or ValueError."""


class FastlimitError(Exception):
    """The base of fastlimit's errors."""


class StoreError(FastlimitError):
    """The store could not be opened or could not answer."""
