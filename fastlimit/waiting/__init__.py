"""Waiting for permits, above any store. `turn` is one acquire, and `queue` says whose turn it is."""
