"""The errors that a user can cure, as opposed to faults of ours."""

import difflib
from collections.abc import Iterable

MEMORY_ADVICE = (
    "To train in less, raise train.microbatches, or set model.remat=true or "
    "mesh.fsdp; `attn-jax plan` finds what fits. To translate in less, lower --batch-size or --beam."
)
OUT_OF_MEMORY = f"Out of memory. {MEMORY_ADVICE}"


class UserError(ValueError):
    """Bad input. The message names the file, line or key, and the cure; commands exit with 2."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name closest to `name`, or else all of them."""
    names = sorted(known)
    close = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """Of another library's error, for quoting in one of ours."""
    return (str(error).strip() or repr(error)).splitlines()[0][:300]


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
    )
