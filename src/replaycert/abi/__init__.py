"""The ABI, actions and their limits."""
