"""The finders and the computation behind the probe. A mistake here can only cause a miss."""
