"""Runs layers that repeat as one scan, so that a deep stack compiles as fast as a shallow one.

This is the `for` loop in `stack.py`, and is tested against it. The weights are stacked on the way in,
so each keeps its own name and shape everywhere else.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from attn_jax import notices
from attn_jax.config import ModelConfig
from attn_jax.models.block import Block
from attn_jax.models.parts import Part, own_parts
from attn_jax.ops.device import Device, current_device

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


def is_wanted(config: ModelConfig, depth: int, *, training: bool) -> bool:
    """Stacking copies the weights, which only a training step does enough work to hide."""
    wanted = _scans(config, depth, current_device()) and (training or bool(config.scan))
    if wanted and config.scan is None:
        _say_once()
    return wanted


def scanned_lists(model: Any, device: Device) -> tuple[str, ...]:
    """The names of the model's lists of layers that train as a scan there."""
    stacks = {name: getattr(model, name) for name in ("encoder", "decoder") if hasattr(model, name)}
    scanned = (name for name in stacks if _scans(model.config, len(stacks[name].layers), device))
    return tuple(f"{name}.layers" for name in scanned)


def _scans(config: ModelConfig, depth: int, device: Device) -> bool:
    if config.scan is not None:
        return config.scan
    # A user's part may read its layer's number, which a scan cannot give.
    return depth > device.deepest_unrolled and not own_parts(config)


@functools.cache
def _say_once() -> None:
    notices.say(
        "A stack this deep trains as a scan. With model.scan=false it takes longer to compile, and "
        "its steps may be faster."
    )


def scan_blocks(
    apply: Callable[..., tuple[Any, Any]], carry: Any, layers: Sequence[tuple[Any, ...]]
) -> tuple[Any, list[Any]]:
    """`carry, result = apply(carry, *layer)` for each layer, which starts with its block.

    A turn of a scan takes as many layers as their pattern has. One that repeats no other runs by itself.
    """
    alike = [(unnumbered(block), *rest) for block, *rest in layers]
    forms, results = [form_of(layer) for layer in alike], list[Any]()

    def turn(carry: Any, group: Any) -> tuple[Any, list[Any]]:
        found = []
        for layer in group:
            carry, result = apply(carry, *layer)
            found.append(result)
        return carry, found

    scanned = jax.checkpoint(turn, policy=_is_worth_keeping, prevent_cse=False)
    while (start := len(results)) < len(layers):
        period, end = _longest_repeat(forms, start)
        groups = [alike[at : at + period] for at in range(start, end, period)]
        # A first layer may put something in `context.shared`, and a scan's carry keeps its form.
        is_own = own_parts(layers[start][0].self_attention.config)
        if len(groups) < 2 or (
            is_own and form_of(jax.eval_shape(turn, carry, groups[0])[0]) != form_of(carry)
        ):
            carry, result = apply(carry, *layers[start])
            results.append(result)
            continue
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *groups)
        carry, found = jax.lax.scan(scanned, carry, stacked)
        for number in range(len(groups)):
            results += jax.tree.map(lambda array, n=number: array[n], found)
    return carry, results


def _longest_repeat(forms: Sequence[Any], start: int) -> tuple[int, int]:
    """The length of the pattern whose repeats cover most layers from there on, and where that ends."""

    def turns(period: int) -> int:
        count, pattern = 1, forms[start : start + period]
        while forms[start + count * period :][:period] == pattern:
            count += 1
        return count

    periods = range(1, max(2, (len(forms) - start) // 2 + 1))
    period = max(periods, key=lambda period: (turns(period) - 1) * period)
    return period, start + turns(period) * period


def _is_worth_keeping(primitive: Any, *_: Any, **__: Any) -> bool:
    """A loop stores all that its gradient needs, where unrolled layers redo the cheap steps."""
    return primitive.name not in _CHEAP


def unnumbered(block: Block) -> Block:
    copy = jax.tree.map(lambda array: array, block)
    for _, part in nnx.iter_modules(copy):
        if isinstance(part, Part):
            part.layer = None
    return copy


def form_of(tree: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
