"""How little energy it takes to flip a model's answer."""
