"""Waiting for permits, above any store. `turn` is one acquire, and `room` says whose turn it is."""
