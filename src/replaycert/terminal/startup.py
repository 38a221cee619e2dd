"""Tuning a command's own process, which a library must not do to its caller's."""

import atexit
import gc
import os
import sys
from pathlib import Path

YOUNG_OBJECTS = 200_000


def import_engine() -> None:
    """Import torch and transformers quickly, and keep their progress from drawing over ours."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # loading is mostly page faults
    # Imports and loading make many objects and little garbage, and none is worth finding at exit.
    gc.set_threshold(YOUNG_OBJECTS)
    atexit.register(gc.freeze)
    is_first = "transformers" not in sys.modules
    gc.disable()
    try:
        from replaycert.model.source import silence_loading
    finally:
        if is_first:
            gc.freeze()
        gc.enable()
    silence_loading()


def quieten_engine() -> None:
    """The same quiet, without the import, so that a mistake in the input need not wait for it."""
    if "transformers" in sys.modules:
        import_engine()
    else:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
