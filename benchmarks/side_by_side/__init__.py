"""The parts of speed.py, and the arms that they time."""
