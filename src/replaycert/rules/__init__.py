"""Rules: what one is, and the validator of a final text. Nothing here knows a model."""
