"""The smallest study: is an answer likely? A test installs it as `protocols/surprise`."""
