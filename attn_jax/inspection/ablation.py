"""Heads that are switched off: a patch that the model carries into every pass, decoding too."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from attn_jax.errors import UserError
from attn_jax.inspection.running import attentions, through
from attn_jax.models import Tokens, Transformer


def without_heads(model: Any, heads: Iterable[tuple[str, int, int]]) -> Any:
    """A copy. Every layer gets a mask, so that whichever heads are off, the program is the same."""
    copy, shapes = jax.tree.map(lambda array: array, model), head_counts(model)
    stacks = {name: getattr(copy, name) for name in ("encoder", "decoder") if hasattr(copy, name)}
    masks = {name: np.ones((count, 1), bool) for name, count in shapes.items()}
    for stack in stacks.values():
        masks |= {name: np.array(patch.args[0]) for name, patch in stack.patches.items()}
    for kind, layer, head in (heads := list(heads)):
        names = attentions(model, kind)
        if 0 <= layer < len(names) and f"{names[layer]}.heads" not in masks:
            raise UserError(
                f'{names[layer]} shows no heads. A mixer does with context.tap("heads", x).'
            )
        if not (0 <= layer < len(names) and 0 <= head < len(masks[f"{names[layer]}.heads"])):
            raise UserError(
                f"{kind} has layers 0 to {len(names) - 1} and heads 0 to {model.config.heads - 1}, "
                f"not {layer} and {head}."
            )
        masks[f"{names[layer]}.heads"][head] = False
    for role, stack in stacks.items() if heads else ():
        own = (name for name in masks if name.startswith(role))
        stack.patches = nnx.data({n: jax.tree_util.Partial(jnp.multiply, masks[n]) for n in own})
    return copy


def has_heads_off(model: Any) -> bool:
    return any(
        getattr(getattr(model, name, None), "patches", None) for name in ("encoder", "decoder")
    )


def head_counts(model: Any) -> dict[str, int]:
    """For each activation that holds heads."""
    found = _activations.eval_shape(model)
    return {
        name: each.shape[2] for name, each in found.items() if name.endswith("_attention.heads")
    }


@jax.jit
def _activations(model: Any) -> Any:
    tokens = Tokens.padded(jnp.zeros((1, min(16, model.config.max_length)), jnp.int32))
    return through(model, [tokens] * (1 + isinstance(model, Transformer)), "*", {})[1]
