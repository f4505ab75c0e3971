"""Waiting for permits, above any store: who is next (room), how they sleep (waiters) and what they do (turn)."""
