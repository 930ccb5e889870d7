"""Masks as descriptions of who may attend to whom, not as length × length matrices."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from attn_jax.ops.views import At, allowed_at, name_of, render, whole_view

_STATIC = {"static": True}


Predicate = Callable[[At], Bool[Array, "..."]]
Positions = tuple[Int[Array, "*batch query"], Int[Array, "*batch key"]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Mask:
    """Conditions that a query and a key must all meet.

    Build one with the `*_mask` functions or `mask_from`, and combine them with `&`, `|` and `~`.

    >>> (causal_mask() & window_mask(1)).dense(3, 3).astype(int).tolist()
    [[1, 0, 0], [1, 1, 0], [0, 1, 1]]
    """

    causal: bool = dataclasses.field(default=False, metadata=_STATIC)
    window: int | None = dataclasses.field(default=None, metadata=_STATIC)
    offset: int | Int[Array, ""] | None = None
    """The position of the first query among the keys. None means 0."""
    valid: Bool[Array, "*batch key"] | None = None
    segments: tuple[tuple[Int[Array, "*batch query"], Int[Array, "*batch key"]], ...] = ()
    arrays: tuple[Bool[Array, "... query key"], ...] = ()
    predicates: tuple[Predicate, ...] = dataclasses.field(default=(), metadata=_STATIC)
    either: tuple[tuple["Mask", ...], ...] = ()
    """Groups of masks, of each of which one must allow the pair. They share this mask's offset."""
    excluded: tuple["Mask", ...] = ()
    """Masks that must not allow the pair."""
    positions: Positions | None = None
    """What predicates and score functions are told of queries and keys, in place of their indices."""
    finite: bool = dataclasses.field(default=False, metadata=_STATIC)
    """What it hides is known to hold no NaN, so that nothing need be cleared. No condition."""

    __array_ufunc__ = None  # makes `numpy_array & mask` come to __rand__

    def __and__(self, other: "Mask | ArrayLike | None") -> "Mask":
        other = as_mask(other)
        windows = [mask.window for mask in (self, other) if mask.window is not None]
        valids = [mask.valid for mask in (self, other) if mask.valid is not None]
        return Mask(
            causal=self.causal or other.causal,
            window=min(windows, default=None),
            valid=functools.reduce(operator.and_, valids) if valids else None,
            segments=self.segments + other.segments,
            arrays=self.arrays + other.arrays,
            predicates=self.predicates + other.predicates,
            either=self.either + other.either,
            excluded=self.excluded + other.excluded,
            **_shared(self, other),
        )

    def __or__(self, other: "Mask | ArrayLike") -> "Mask":
        other = as_mask(other)
        return Mask(either=((_bare(self), _bare(other)),), **_shared(self, other))

    def __invert__(self) -> "Mask":
        return Mask(excluded=(_bare(self),), **_shared(self, self))

    __rand__ = __and__
    __ror__ = __or__

    def __bool__(self) -> bool:
        raise TypeError(
            "`and`, `or` and `not` do not combine masks: use `&`, `|` and `~`. To ask whether there "
            "is a mask, write `mask is not None`."
        )

    def __repr__(self) -> str:
        return f"Mask({_spelled(self)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """In a notebook, with a picture of its first example's corner."""
        queries, keys = (max(lengths, default=None) for lengths in fixed_lengths(self))
        rows, columns = (jnp.arange(min(n or keys or 8, 32)) for n in (queries, keys))
        corner = allowed_at(self, rows[:, None], columns[None]).reshape(-1, len(rows), len(columns))
        picture = (" ".join("■" if seen else "·" for seen in row) for row in corner[0].tolist())
        printer.text("\n".join([repr(self), *picture]))

    def dense(
        self, queries: int | None = None, keys: int | None = None, *, leading: tuple[int, ...] = ()
    ) -> Bool[Array, "... query key"]:
        """The mask as an array: `[query, key]`, or `[*batch, 1, query, key]` with a batch.

        A length that is left out is read from the mask's arrays, or else equals the other one.

        Args:
            leading: The sizes `(*batch, heads)`, for predicates that read `at.batch` or `at.head`.
                Without them, those are 0.
        """
        query_lengths, key_lengths = fixed_lengths(self)
        queries = max(query_lengths, default=None) if queries is None else queries
        keys = max(key_lengths, default=queries) if keys is None else keys
        if keys is None:
            raise ValueError("This mask fits any length, so name one: mask.dense(queries, keys).")
        queries = keys if queries is None else queries
        allowed = render(self, whole_view(self, queries, keys, leading))
        return jnp.broadcast_to(allowed, (*allowed.shape[:-2], queries, keys))


def parts(mask: Mask) -> Iterator[Mask]:
    """The mask, and all those inside it."""
    yield mask
    for part in (*(part for group in mask.either for part in group), *mask.excluded):
        yield from parts(part)


def map_parts(function: Callable[[Mask], Mask], mask: Mask) -> Mask:
    return dataclasses.replace(
        function(mask),
        either=tuple(tuple(map_parts(function, part) for part in group) for group in mask.either),
        excluded=tuple(map_parts(function, part) for part in mask.excluded),
    )


def mask_from(predicate: Predicate) -> Mask:
    """A mask from a function of `at.batch`, `at.head`, `at.query` and `at.key`.

    Args:
        predicate: Elementwise, and True where the query may see the key. It may index arrays that it
            closes over.

    >>> sinks = mask_from(lambda at: at.key < 1)
    >>> (window_mask(0) | sinks).dense(3).astype(int).tolist()
    [[1, 0, 0], [1, 1, 0], [1, 0, 1]]
    """
    if not callable(predicate):
        raise TypeError("mask_from takes a function, such as `lambda at: at.key < 4`.")
    return Mask(predicates=(predicate,))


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


def fixed_lengths(mask: Mask) -> tuple[list[int], list[int]]:
    """The query and key lengths that the mask's arrays fix."""
    queries, keys = list[int](), list[int]()
    for part in parts(mask):
        sides = [*part.segments, *[part.positions] * (part.positions is not None)]
        queries += [side[0].shape[-1] for side in sides if side]
        keys += [side[1].shape[-1] for side in sides if side]
        keys += [] if part.valid is None else [part.valid.shape[-1]]
        queries += [array.shape[-2] for array in part.arrays if array.shape[-2] != 1]
        keys += [array.shape[-1] for array in part.arrays if array.shape[-1] != 1]
    return queries, keys


def _shared(first: Mask, second: Mask) -> dict[str, Any]:
    """What says where the queries and keys are, and so holds for a whole combination."""
    shared = {"finite": first.finite or second.finite}
    for name in ("offset", "positions"):
        one, other = getattr(first, name), getattr(second, name)
        if one is not None and other is not None and one is not other:
            traced = any(isinstance(value, jax.core.Tracer) for value in (one, other))
            if name == "positions" or traced or one != other:
                raise ValueError(f"The queries have one {name}: give it to only one of the masks.")
        shared[name] = other if one is None else one
    return shared


def _bare(mask: Mask) -> Mask:
    return dataclasses.replace(mask, offset=None, positions=None, finite=False)


def _spelled(mask: Mask) -> str:
    def operand(part: Mask) -> str:
        text = _spelled(part) or "all"
        return f"({text})" if " & " in text else text

    words = ["causal"] * mask.causal + [f"window {mask.window}"] * (mask.window is not None)
    words += [f"offset {mask.offset}"] * (mask.offset is not None)
    arrays = [("padding", mask.valid)] if mask.valid is not None else []
    arrays += [("segments", ids) for _, ids in mask.segments] + [("array", a) for a in mask.arrays]
    words += [f"{name}{list(getattr(array, 'shape', ()))}" for name, array in arrays]
    words += map(name_of, mask.predicates)
    words += [f"({' | '.join(map(operand, group))})" for group in mask.either]
    return " & ".join([*words, *(f"~{operand(part)}" for part in mask.excluded)])
