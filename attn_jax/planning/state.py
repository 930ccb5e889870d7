"""The size of what a model keeps while it decodes."""

from typing import Any

import jax

from attn_jax.errors import UserError


def decoding_state_bytes(model: Any, length: int) -> int | None:
    """For one text of this length, without its source. None if the model does not decode."""
    if not hasattr(model, "decoder"):
        return None
    try:
        past = jax.eval_shape(lambda stack: stack.empty_past(1, 1, length), model.decoder)
    except UserError:  # a part that cannot be decoded, which the audit explains
        return None
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(past))
