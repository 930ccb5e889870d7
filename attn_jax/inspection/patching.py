"""Activation patching: what a measure becomes when one piece of a pass comes from another input."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from attn_jax import notices
from attn_jax.inspection.running import Measure
from attn_jax.inspection.subject import Subject, measured, slope_of
from attn_jax.ops.device import current_device

POSITIONS, HEADS = 1, 2  # axes of an activation


def patch_each(
    clean: Subject,
    corrupted: Subject,
    measure: Measure,
    names: Sequence[str],
    axis: int,
    *,
    head: str | None,
    estimate: bool,
) -> tuple[Float[np.ndarray, "names places"], float]:
    """The measure with each place along this axis of each activation from `clean`, and with none.

    An `estimate` is the first-order one, from a single gradient (attribution patching).
    """
    names = tuple(names)
    sources = _read(clean, head, names)[1]
    if estimate:
        logits, own = _read(corrupted, head, names)
        slopes = _slopes(corrupted, own, slope_of(measure, logits), head)
        others = tuple({*range(own[names[0]].ndim)} - {axis})
        changes = [jnp.float32((sources[n] - own[n]) * slopes[n]).sum(others) for n in names]
        return (unpatched := measured(measure, logits)) + np.stack(changes), unpatched

    shape = len(names), sources[names[0]].shape[axis]
    places = np.arange(-1, np.prod(shape))  # the first patches nothing
    tokens = sum(each.ids.size for each in corrupted.tokens)
    calls = -(-len(places) * tokens // current_device().inference_tokens)
    together, found = -(-len(places) // calls), list[float]()
    for start in notices.progress_bar("Patching", iterable=range(0, len(places), together)):
        chosen = np.arange(start - 1, start - 1 + together)[:, None] == places[1:]
        logits = _patched(corrupted, sources, chosen.reshape(-1, *shape), head, axis)
        found += [measured(measure, each) for each in np.asarray(logits)]
    return np.reshape(found[1 : len(places)], shape), found[0]


_read = jax.jit(Subject.last_logits, static_argnums=(1, 2))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _patched(
    subject: Subject,
    sources: Mapping[str, Array],
    chosen: Bool[Array, "variants names places"],
    head: str | None,
    axis: int,
) -> Float[Array, "variants rows classes"]:
    """The choice is an array, so one program serves every place, and many in each product."""

    def replace(source: Array, where: Array, own: Array) -> Array:
        return jnp.where(where.reshape(-1, *[1] * (own.ndim - axis - 1)), source, own)

    def logits(chosen: Array) -> Array:
        patch = {
            name: functools.partial(replace, source, where)
            for (name, source), where in zip(sources.items(), chosen, strict=True)
        }
        return subject.last_logits(head, patch=patch)[0]

    return jax.vmap(logits)(chosen)


@functools.partial(jax.jit, static_argnums=3)
def _slopes(
    subject: Subject, like: Mapping[str, Array], of_logits: Array, head: str | None
) -> Mapping[str, Array]:
    def measure(changes: Mapping[str, Array]) -> Array:
        patch = {name: functools.partial(jnp.add, change) for name, change in changes.items()}
        return (subject.last_logits(head, patch=patch)[0] * of_logits).sum()

    return jax.grad(measure)(jax.tree.map(jnp.zeros_like, like))
