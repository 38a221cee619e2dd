"""The finders and the computation behind the probe. A mistake here can never admit an action."""
