"""What the adapters for HTTP clients share, beneath the Pacer."""
