"""Masks as descriptions of who may attend to whom, not as length × length matrices."""

import dataclasses
import functools
import operator
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Mask:
    """Conditions that a query and a key must all meet. Build one with the `*_mask` functions.

    >>> (causal_mask() & window_mask(1)).dense(3, 3).astype(int).tolist()
    [[1, 0, 0], [1, 1, 0], [0, 1, 1]]
    """

    causal: bool = dataclasses.field(default=False, metadata={"static": True})
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    offset: int | Int[Array, ""] | None = None
    """The position of the first query among the keys. None means 0."""
    valid: Bool[Array, "*batch key"] | None = None
    segments: tuple[tuple[Int[Array, "*batch query"], Int[Array, "*batch key"]], ...] = ()
    arrays: tuple[Bool[Array, "... query key"], ...] = ()

    _finite: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether what it hides is known to hold no NaN, so that nothing need be cleared."""

    __array_ufunc__ = None  # makes `numpy_array & mask` come to __rand__

    def __and__(self, other: "Mask | ArrayLike | None") -> "Mask":
        other = as_mask(other)
        windows = [mask.window for mask in (self, other) if mask.window is not None]
        valids = [mask.valid for mask in (self, other) if mask.valid is not None]
        return Mask(
            causal=self.causal or other.causal,
            window=min(windows, default=None),
            offset=_common_offset(self.offset, other.offset),
            valid=functools.reduce(operator.and_, valids) if valids else None,
            segments=self.segments + other.segments,
            arrays=self.arrays + other.arrays,
            _finite=self._finite or other._finite,
        )

    __rand__ = __and__

    def __bool__(self) -> bool:
        warnings.warn(
            "`and` and `or` keep only one of two masks: combine them with `&`. To ask whether there "
            "is a mask, write `mask is not None`.",
            stacklevel=2,
        )
        return True

    def __repr__(self) -> str:
        parts = ["causal"] * self.causal + [f"window {self.window}"] * (self.window is not None)
        parts += [f"offset {self.offset}"] * (self.offset is not None)
        arrays = [("padding", self.valid)] if self.valid is not None else []
        arrays += [("segments", ids) for _, ids in self.segments] + [
            ("array", a) for a in self.arrays
        ]
        parts += [f"{name}{list(getattr(array, 'shape', ()))}" for name, array in arrays]
        return f"Mask({' & '.join(parts)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """In a notebook, with a picture of its first example's corner."""
        queries, keys = (max(lengths, default=None) for lengths in self._lengths())
        rows, columns = (jnp.arange(min(n or keys or 8, 32)) for n in (queries, keys))
        corner = self._at(rows[:, None], columns[None]).reshape(-1, len(rows), len(columns))[0]
        picture = (" ".join("■" if allowed else "·" for allowed in row) for row in corner.tolist())
        printer.text("\n".join([repr(self), *picture]))

    def dense(
        self, queries: int | None = None, keys: int | None = None
    ) -> Bool[Array, "... query key"]:
        """The mask as an array: `[query, key]`, or `[*batch, 1, query, key]` with a batch.

        A length that is left out is read from the mask's arrays, or else equals the other one.
        """
        query_lengths, key_lengths = self._lengths()
        queries = max(query_lengths, default=None) if queries is None else queries
        keys = max(key_lengths, default=queries) if keys is None else keys
        if keys is None:
            raise ValueError("This mask fits any length, so name one: mask.dense(queries, keys).")
        queries = keys if queries is None else queries
        allowed = self._render(
            jnp.arange(queries)[:, None],
            jnp.arange(keys)[None, :],
            at_queries=lambda ids: ids[..., :, None],
            at_keys=lambda ids: ids[..., None, :],
            at_pairs=lambda array: array,
        )
        return jnp.broadcast_to(allowed, (*allowed.shape[:-2], queries, keys))

    def _at(
        self, queries: Int[Array, "#rows #columns"], keys: Int[Array, "#rows #columns"]
    ) -> Bool[Array, "... rows columns"]:
        """Some entries of `dense()`, without rendering the others."""
        return self._render(
            queries,
            keys,
            at_queries=lambda ids: ids[..., queries],
            at_keys=lambda ids: ids[..., keys],
            at_pairs=lambda array: array[..., queries, keys],
        )

    def _render(
        self, queries: Array, keys: Array, *, at_queries: Any, at_keys: Any, at_pairs: Any
    ) -> Array:
        distance = queries + (0 if self.offset is None else self.offset) - keys
        allowed = jnp.ones(distance.shape, bool)
        if self.causal:
            allowed &= distance >= 0
        if self.window is not None:
            allowed &= abs(distance) <= self.window
        if self.valid is not None:
            allowed &= at_keys(self.valid)
        for query_ids, key_ids in self.segments:
            allowed &= (at_queries(query_ids) == at_keys(key_ids)) & (at_keys(key_ids) != 0)
        if allowed.ndim > 2:
            allowed = allowed[..., None, :, :]  # every head gets the same mask
        for array in self.arrays:
            allowed &= at_pairs(array)
        return allowed

    def _lengths(self) -> tuple[list[int], list[int]]:
        """The query and key lengths that the mask's arrays fix."""
        queries = [ids.shape[-1] for ids, _ in self.segments]
        keys = [ids.shape[-1] for _, ids in self.segments]
        keys += [] if self.valid is None else [self.valid.shape[-1]]
        queries += [array.shape[-2] for array in self.arrays if array.shape[-2] != 1]
        keys += [array.shape[-1] for array in self.arrays if array.shape[-1] != 1]
        return queries, keys


def causal_mask(*, offset: int | Int[Array, ""] | None = None) -> Mask:
    """The look-ahead mask: query i sees keys up to i + `offset`.

    >>> causal_mask(offset=1).dense(1, 3).tolist()
    [[True, True, False]]
    """
    return Mask(causal=True, offset=offset)


def window_mask(radius: int, *, offset: int | Int[Array, ""] | None = None) -> Mask:
    """Local attention: query i sees the keys at most `radius` away from i + `offset`.

    >>> window_mask(1).dense(1, 3).tolist()
    [[True, True, False]]
    """
    if radius < 0:
        raise ValueError(f"A window's radius must be 0 or more, not {radius}.")
    return Mask(window=operator.index(radius), offset=offset)


def padding_mask(valid: Bool[ArrayLike, "*batch key"]) -> Mask:
    """No query sees a key that is padding. `valid` is True at real tokens.

    >>> padding_mask(jnp.array([True, False])).dense().tolist()
    [[True, False], [True, False]]
    """
    valid = jnp.asarray(valid)
    if valid.dtype != bool or valid.ndim == 0:
        raise TypeError(
            f"padding_mask takes booleans of shape [..., key], True at real tokens, not "
            f"{valid.dtype}{list(valid.shape)}. Pass `ids != pad_id` or `flags.astype(bool)`."
        )
    return Mask(valid=valid)


def segment_mask(
    ids: Int[ArrayLike, "*batch query"], key_ids: Int[ArrayLike, "*batch key"] | None = None
) -> Mask:
    """Packed rows: a query sees the keys with its own id, and id 0 is padding.

    Cross-attention passes the other sequence's ids as `key_ids`.

    >>> segment_mask(jnp.array([1, 2, 0])).dense().astype(int).tolist()
    [[1, 0, 0], [0, 1, 0], [0, 0, 0]]
    """
    pair = jnp.asarray(ids), jnp.asarray(ids if key_ids is None else key_ids)
    if not all(jnp.issubdtype(side.dtype, jnp.integer) and side.ndim for side in pair):
        raise TypeError("Segment ids are integers of shape [..., length], with 0 for padding.")
    return Mask(segments=(pair,))


def over_finite(mask: Mask) -> Mask:
    """For a model, which keeps its own padding finite. Clearing its cache would cost a copy a step."""
    return dataclasses.replace(mask, _finite=True)


def without_padding(mask: Mask, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    """With zeros for keys that no query sees, and for padded queries: weight 0 times NaN is NaN."""
    if mask._finite:
        return q, k, v
    queries, places = q.shape[-3], jnp.arange(k.shape[-3])
    seen = [] if mask.valid is None else [mask.valid[..., None]]
    seen += [key_ids[..., None] != 0 for _, key_ids in mask.segments]
    seen += [jnp.atleast_2d(array.any(axis=-2)).swapaxes(-1, -2) for array in mask.arrays]
    if mask.offset is not None or queries < len(places):
        first, reach = 0 if mask.offset is None else mask.offset, 0 if mask.causal else mask.window
        seen += [] if reach is None else [places[:, None] < first + queries + reach]
        seen += [] if mask.window is None else [places[:, None] >= first - mask.window]
    for query_ids, _ in mask.segments:
        q = jnp.where(query_ids[..., None, None] != 0, q, 0)
    if seen:
        kept = functools.reduce(operator.and_, seen)[..., None]
        k, v = jnp.where(kept, k, 0), jnp.where(kept, v, 0)
    return q, k, v


def as_mask(mask: Mask | ArrayLike | None) -> Mask:
    """Any of the accepted spellings of a mask, as a `Mask`."""
    if mask is None:
        return Mask()
    if isinstance(mask, Mask):
        return mask
    array = jnp.asarray(mask)
    if array.dtype != bool:
        raise TypeError(
            f"Masks are boolean, and True means attend; this one is {array.dtype}. Additive terms "
            "such as 0 and -inf go in `bias`."
        )
    if array.ndim < 2:
        raise ValueError(
            f"A mask array has axes [query, key], not shape {array.shape}. To hide keys, use "
            "padding_mask(valid)."
        )
    return Mask(arrays=(array,))


def fit_mask(mask: Mask | ArrayLike | None, weights_shape: tuple[int, ...]) -> Mask:
    """`mask` as a `Mask`, once it is known to fit weights of shape `[..., heads, query, key]`."""
    mask = as_mask(mask)
    *batch, _, queries, keys = weights_shape
    for array in mask.arrays:
        if array.ndim not in (2, len(weights_shape)):
            raise ValueError(
                f"A mask of shape {array.shape} is ambiguous for weights of shape {weights_shape}: "
                "give it the axes [query, key], or all of [..., heads, query, key]. For one mask "
                "per example, pass mask[..., None, :, :]."
            )
    wanted = [(array, weights_shape) for array in mask.arrays]
    wanted += [] if mask.valid is None else [(mask.valid, (*batch, keys))]
    for query_ids, key_ids in mask.segments:
        wanted += [(query_ids, (*batch, queries)), (key_ids, (*batch, keys))]
    query_lengths, key_lengths = mask._lengths()
    lengths_agree = set(query_lengths) <= {queries} and set(key_lengths) <= {keys}
    if not (lengths_agree and all(broadcasts_to(array.shape, shape) for array, shape in wanted)):
        raise ValueError(
            f"A mask made of arrays of shapes {[array.shape for array, _ in wanted]} does not fit "
            f"weights [..., heads, query, key] of shape {weights_shape}."
        )
    arrays = [jnp.broadcast_to(array, (*array.shape[:-2], queries, keys)) for array in mask.arrays]
    return dataclasses.replace(mask, arrays=tuple(arrays))


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _common_offset(first: Any, second: Any) -> Any:
    if first is None or second is None or first is second:
        return second if first is None else first
    if any(isinstance(offset, jax.core.Tracer) for offset in (first, second)) or first != second:
        raise ValueError("The queries have one offset: give it to only one of the masks.")
    return first
