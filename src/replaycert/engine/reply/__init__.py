"""A reply under a rule: the tokens that each step allows, decoding, and its replay."""
