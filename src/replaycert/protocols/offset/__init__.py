"""The offset study: whether a prefix's mean offset makes the model compute."""
