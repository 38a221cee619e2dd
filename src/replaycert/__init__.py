"""ReplayCert: steer a frozen language model, and admit the write only after replay proves it.

The public API is listed in `__init__.pyi`. Each name is imported on first use, so that importing
the package is quick and brings no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
