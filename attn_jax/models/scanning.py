"""Runs layers that are alike as one loop, so that a deep stack compiles as fast as a shallow one.

This is `for block in blocks: x = apply(block, x, key)`, and is tested against it. The weights are
stacked on the way in, so each keeps its own name and shape everywhere else.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from attn_jax import notices
from attn_jax.config import ModelConfig
from attn_jax.models.attention import MultiHeadAttention
from attn_jax.models.block import Block, attention_layers
from attn_jax.ops.device import Device, current_device

Apply = Callable[[Block, Array, PRNGKeyArray | None], Array]

_CHEAP = {
    *("add", "sub", "mul", "div", "neg", "max", "min", "square", "integer_pow", "select_n"),
    *("exp", "erf", "erfc", "tanh", "logistic", "sin", "cos", "eq", "ne", "ge", "gt", "le", "lt"),
    *("and", "or", "not", "xor", "shift_right_logical", "iota", "convert_element_type", "name"),
    *(
        "broadcast_in_dim",
        "reshape",
        "squeeze",
        "transpose",
        "sharding_constraint",
        "custom_jvp_call",
    ),
}


def is_wanted(config: ModelConfig, blocks: Sequence[Block], *, training: bool) -> bool:
    """Stacking copies the weights, which only a training step does enough work to hide."""
    if config.scan is not None:
        return config.scan
    if wanted := training and _is_deep(blocks, current_device()):
        _say_once()
    return wanted


def looped_lists(model: Any, device: Device) -> tuple[str, ...]:
    """The names of the model's lists of layers that train as a loop there."""
    stacks = {name: getattr(model, name) for name in ("encoder", "decoder") if hasattr(model, name)}
    asked = model.config.scan
    return tuple(
        f"{name}.layers"
        for name, stack in stacks.items()
        if (_is_deep(stack.layers, device) if asked is None else asked)
    )


def _is_deep(blocks: Sequence[Block], device: Device) -> bool:
    """An attention of the user's own may read its layer's number, which a loop cannot give."""
    layers = (layer for block in blocks for layer in attention_layers(block))
    return len(blocks) > device.deepest_unrolled and all(
        type(each) is MultiHeadAttention for each in layers
    )


@functools.cache
def _say_once() -> None:
    notices.say(
        "A stack this deep trains as a loop. With model.scan=false it takes longer to compile, and "
        "its steps may be faster."
    )


def scan_blocks(
    apply: Apply, blocks: Sequence[Block], x: Array, keys: Sequence[Any], *, period: int = 1
) -> Array:
    """A turn of a loop takes `period` blocks. A block that repeats no other runs by itself."""
    layers = list(zip(map(_unnumbered, blocks), keys, strict=True))
    forms = [_form(layer) for layer in layers]

    def turn(x: Array, group: Any) -> tuple[Array, None]:
        for block, key in group:
            x = apply(block, x, key)
        return x, None

    looped = jax.checkpoint(turn, policy=_is_worth_keeping, prevent_cse=False)
    start = 0
    while start < len(layers):
        end = start + period
        while len(forms) >= end + period and forms[end : end + period] == forms[start:][:period]:
            end += period
        if end == start + period:
            x, start = apply(blocks[start], x, keys[start]), start + 1
            continue
        groups = [layers[at : at + period] for at in range(start, end, period)]
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *groups)
        x, start = jax.lax.scan(looped, x, stacked)[0], end
    return x


def _is_worth_keeping(primitive: Any, *_: Any, **__: Any) -> bool:
    """A loop stores all that its gradient needs, where unrolled layers redo the cheap steps."""
    return primitive.name not in _CHEAP


def _unnumbered(block: Block) -> Block:
    copy = jax.tree.map(lambda array: array, block)
    for layer in attention_layers(copy):
        layer.layer = None
    return copy


def _form(layer: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(layer)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
