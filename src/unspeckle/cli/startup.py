"""Shortening the start of a command, which is mostly imports and loading the network."""

import gc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from unspeckle.models.runtime import load_model


@contextmanager
def preload_network(method: str, model: Path | None, device: str | None) -> Iterator[None]:
    """Load the default network on another core, while the block imports the command's modules.

    Garbage collection is suspended, since an import leaves little garbage. A `model` that fails to
    load is reported when the command loads it again. The other methods load quickly by themselves.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with ThreadPoolExecutor(1) as executor:
            if method == "default" and device in (None, "cpu"):
                executor.submit(load_model, "default", model)
            yield
    finally:
        if was_enabled:
            gc.enable()
