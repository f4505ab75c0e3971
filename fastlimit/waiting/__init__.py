"""Waiting for permits, above any store. `acquire` is one call, and `queue` says whose turn it is."""
