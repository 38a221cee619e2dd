"""Ports, actions and their energy."""
