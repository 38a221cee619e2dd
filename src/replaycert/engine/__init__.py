"""The scheduler, the KV cache, replay and the executor."""
