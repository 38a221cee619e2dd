"""The tokens that a rule allows at each step of a reply."""
