"""What a mask allows, worked out for some pairs of queries and keys: all, or a back end's block."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

if TYPE_CHECKING:
    from attn_jax.ops.masks import Mask


class At(NamedTuple):
    """Where a score is: integer arrays that broadcast against the scores."""

    batch: Int[Array, "..."]
    """The example's number, counted through all batch axes."""
    head: Int[Array, "..."]
    """The query's head."""
    query: Int[Array, "..."]
    """The query's position in its own sequence."""
    key: Int[Array, "..."]
    query_index: Int[Array, "..."]
    """The query's place along the row, by which to index an array that was computed from the row."""
    key_index: Int[Array, "..."]


class View(NamedTuple):
    """Some pairs of queries and keys: all of them, or a back end's block."""

    distance: Int[Array, "rows columns"]
    """From the key's index to the query's, plus the offset."""
    at: At
    at_queries: Callable[[Array], Array]
    """From `[*batch, query]` to what broadcasts against these pairs, in all heads."""
    at_keys: Callable[[Array], Array]
    at_pairs: Callable[[Array], Array]
    """From `[..., query, key]`."""


def render(mask: "Mask", view: View) -> Bool[Array, "... rows columns"]:
    """What every field of a mask means."""
    allowed = jnp.ones(view.distance.shape, bool)
    if mask.causal:
        allowed &= view.distance >= 0
    if mask.window is not None:
        allowed &= abs(view.distance) <= mask.window
    if mask.valid is not None:
        allowed &= view.at_keys(mask.valid)
    for query_ids, key_ids in mask.segments:
        allowed &= (view.at_queries(query_ids) == view.at_keys(key_ids)) & (
            view.at_keys(key_ids) != 0
        )
    for array in mask.arrays:
        allowed &= view.at_pairs(array)
    for predicate in mask.predicates:
        if jnp.result_type(found := predicate(view.at)) != jnp.bool_:
            raise TypeError(
                f"The predicate {name_of(predicate)} gives {jnp.result_type(found)}, not booleans. "
                "Terms to add to the scores go in `score`."
            )
        allowed &= found
    for group in mask.either:
        allowed &= functools.reduce(operator.or_, (render(part, view) for part in group))
    for part in mask.excluded:
        allowed &= ~render(part, view)
    return allowed


def whole_view(mask: "Mask", queries: int, keys: int, leading: tuple[int, ...]) -> View:
    return _view(
        mask,
        jnp.arange(queries)[:, None],
        jnp.arange(keys)[None, :],
        leading,
        lambda ids: ids[..., :, None],
        lambda ids: ids[..., None, :],
        lambda array: array,
    )


def view_at(
    mask: "Mask",
    queries: Int[Array, "#rows #columns"],
    keys: Int[Array, "#rows #columns"],
    leading: tuple[int, ...] = (),
) -> View:
    """Of the pairs with these indices, without making the others."""
    return _view(
        mask,
        queries,
        keys,
        leading,
        lambda ids: ids[..., queries],
        lambda ids: ids[..., keys],
        lambda array: array[..., queries, keys],
    )


def block_view(
    mask: "Mask", corner: Int[Array, " 2"], shape: tuple[int, int], leading: tuple[int, ...] = ()
) -> View:
    """Of so many queries and keys from these on, which must all exist. It slices, and never gathers."""
    return _view(
        mask,
        corner[0] + jnp.arange(shape[0])[:, None],
        corner[1] + jnp.arange(shape[1])[None, :],
        leading,
        lambda ids: block_of(ids[..., :, None], corner, shape),
        lambda ids: block_of(ids[..., None, :], corner, shape),
        lambda array: block_of(array, corner, shape),
    )


def block_of(pairs: Array, corner: Int[Array, " 2"], shape: tuple[int, int]) -> Array:
    """Of `[..., query, key]`, in which an axis of size 1 stays as it is."""
    sizes = (*pairs.shape[:-2], *map(min, pairs.shape[-2:], shape))
    starts = [jnp.zeros((), corner.dtype)] * (pairs.ndim - 2) + list(corner)
    return jax.lax.dynamic_slice(pairs, starts, sizes, allow_negative_indices=False)


def allowed_at(
    mask: "Mask", queries: Array, keys: Array, leading: tuple[int, ...] = ()
) -> Bool[Array, "... rows columns"]:
    """Some entries of `mask.dense()`."""
    return render(mask, view_at(mask, queries, keys, leading))


def _view(
    mask: "Mask", queries: Array, keys: Array, leading: tuple[int, ...], *pick: Callable[..., Array]
) -> View:
    def for_all_heads(side: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda ids: side(ids)[..., None, :, :] if ids.ndim > 1 else side(ids)

    at_queries, at_keys = map(for_all_heads, pick[:2])
    places = queries + (0 if mask.offset is None else mask.offset), keys
    distance = places[0] - keys
    if mask.positions is not None:
        places = at_queries(mask.positions[0]), at_keys(mask.positions[1])
    batch = head = jnp.zeros((1, 1), jnp.int32)
    if leading:
        batch = jnp.arange(functools.reduce(operator.mul, leading[:-1], 1))
        batch, head = batch.reshape(*leading[:-1], 1, 1, 1), jnp.arange(leading[-1])[:, None, None]
    return View(distance, At(batch, head, *places, queries, keys), at_queries, at_keys, pick[2])


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "<lambda>").replace("<lambda>", "predicate")
