"""The offline verifier. It needs no model, no torch and no network."""
