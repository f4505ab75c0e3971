"""Waiting for permits, above any store. `steps` is one call's wait, and `queue` says whose turn it is."""
