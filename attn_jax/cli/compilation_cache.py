"""JAX's cache of compiled programs, which never replaces an entry that it left half-written."""

import contextlib
import glob
import re
import warnings
from pathlib import Path

import jax

from attn_jax.errors import UserError
from attn_jax.storage import cache_folder, is_remote

_FAILURE = r"Error (?:reading|writing) persistent compilation cache entry for '([^']+)'"


def switch_on() -> None:
    warnings.filterwarnings("always", _FAILURE)  # `heal` must hear of each
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(UserError):  # a read-only home costs time, and no more
            jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def heal(warning: str) -> bool:
    """If the warning is of an entry, deletes that, and says so. JAX names only its function."""
    failure, folder = re.match(_FAILURE, warning), jax.config.values["jax_compilation_cache_dir"]
    if failure is None or folder is None or is_remote(folder):
        return False
    for entry in Path(folder).glob(f"{glob.escape(failure[1])}-*cache"):
        with contextlib.suppress(OSError):
            entry.unlink()
    return True
