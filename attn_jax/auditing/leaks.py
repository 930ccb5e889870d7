"""Finds a token that depends on one which it must not: a later one, another text's, or padding."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attn_jax.models import probing
from attn_jax.models.block import CROSS
from attn_jax.models.probing import Place, Rows

_TOLERANCE = 1e-4  # sums along a row, and transforms of it, carry rounding from text to text
_ALONE_TOLERANCE = 2e-4
_FUTURE = (
    "A convolution with SAME padding, an attention without its mask, or a mean over the whole text "
    "does that."
)
_BORDER = (
    "A recurrence, a shift or a convolution must start again where context.positions is 0, and an "
    "attention must keep its mask. An array that was computed from the row is indexed by "
    "at.query_index and at.key_index, and not by at.query and at.key."
)
_BATCH = "Statistics of the whole batch do that, and so does a capacity that its tokens share."
_INDEX = (
    "It goes by a token's index in the row, or by the row's length. Use context.positions, at.query "
    "and at.key, and count the keys that the mask allows."
)


def layout(length: int) -> np.ndarray:
    """A row of three texts and padding, whose borders fall inside any chunk; and a row of one text."""
    ends = np.array([0.22, 0.55, 0.86]) * length // 2 * 2 + 1
    packed = (np.searchsorted(ends, np.arange(length), side="right") + 1) % 4
    return np.stack([packed, np.ones(length)]).astype(np.int32)


def leaks(stack: Any, length: int) -> dict[str, str]:
    """For "causality" and "isolation", the first part that breaks it. Each token is changed in turn."""
    rows, others = (probing.random_rows(stack, layout(length), seed) for seed in (0, 1))
    segments = np.concatenate([rows.tokens.segments, *[rows.memory_segments] * stack.cross], axis=1)
    row, column = np.indices(segments.shape).reshape(2, -1, 1, 1)  # of the token that is changed
    own_row, own_column = np.indices(rows.tokens.segments.shape)
    real = rows.tokens.segments != 0
    together = (row == own_row) & (segments[row, column] == rows.tokens.segments)
    forbidden = {"isolation": real & ~together}
    if stack.role == "decoder":
        forbidden["causality"] = real & together & (own_column < column) & (column < length)

    found, moved = (
        dict[str, str](),
        jax.device_get(probing.compiled(_moved_by_each)(stack, rows, others)),
    )
    for place in probing.places_of(stack):
        for check, wrong in forbidden.items():
            if check not in found and (leak := (moved[place.tap] > _TOLERANCE) & wrong).any():
                strongest = np.where(leak, moved[place.tap], 0).argmax()
                change, *reader = map(int, np.unravel_index(strongest, leak.shape))
                changed = int(row.ravel()[change]), int(column.ravel()[change])
                found[check] = _described(stack, place, check, rows, segments, reader, changed)
    if "isolation" not in found and (difference := next(_unlike_alone(stack, rows), None)):
        found["isolation"] = difference
    return found


def _moved_by_each(stack: Any, rows: Rows, others: Rows) -> probing.Taps:
    """For each token of the rows and then of their sources: how far replacing it moves every token."""
    length, key = rows.x.shape[1], jax.random.key(0)  # as in training, which is where a leak pays
    before, after = (
        jnp.concatenate([r.x, *[r.memory] * stack.cross], axis=1) for r in (rows, others)
    )

    def taps(number: Any) -> probing.Taps:
        chosen = jnp.arange(before[..., 0].size).reshape(*before.shape[:2], 1) == number
        both = jnp.where(chosen, after, before)
        changed = rows._replace(
            x=both[:, :length], memory=both[:, length:] if stack.cross else None
        )
        return probing.through(stack, *changed, key=key)[0]

    def compare(first: probing.Taps, number: Any) -> tuple[probing.Taps, probing.Taps]:
        now = taps(number)
        first = jax.tree.map(lambda old, new: jnp.where(number < 0, new, old), first, now)
        return first, jax.tree.map(probing.gaps, now, first)

    # The unchanged rows take the first turn, so that the model is compiled once.
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(taps, 0))
    moved = jax.lax.scan(compare, nothing, jnp.arange(-1, before[..., 0].size))[1]
    return jax.tree.map(lambda array: array[1:], moved)


def _described(
    stack: Any,
    place: Place,
    check: str,
    rows: Rows,
    segments: np.ndarray,
    reader: list[int],
    changed: tuple[int, int],
) -> str:
    length, positions = rows.x.shape[1], rows.tokens.positions
    start = f"{place.describe(stack.config)}: the token at position {positions[*reader]} depends on"
    if changed[1] >= length:
        other = f"index {changed[1] - length} of a row of sources, which is not of its own source"
    elif not segments[changed]:
        other = f"padding, at index {changed[1]} of a row"
    elif check == "causality":
        return f"{start} the later one at position {positions[changed]}. {_FUTURE}"
    else:
        other = f"position {positions[changed]} of another text"
    if changed[0] != reader[0]:
        return f"{start} {other}, in another row of the batch. {_BATCH}"
    return f"{start} {other}. {_BORDER}"


def _unlike_alone(stack: Any, rows: Rows) -> Iterator[str]:
    """Compares the packed texts with the same texts, each at the start of a shorter row."""
    length, segments = rows.x.shape[1], rows.tokens.segments[0]
    texts = [np.flatnonzero(segments == number) for number in (1, 2, 3)]
    real = (
        np.arange(max(length // 2, *map(len, texts))) < np.array([len(t) for t in texts])[:, None]
    )
    columns = np.zeros(real.shape, int)
    columns[real] = np.concatenate(texts)
    alone = probing.random_rows(stack, real.astype(np.int32))._replace(x=rows.x[0, columns])
    if stack.cross:
        shifts = np.arange(3) * probing.SOURCE // 3
        alone = alone._replace(memory=np.stack([np.roll(rows.memory[0], -n, 0) for n in shifts]))

    def compare(stack: Any) -> probing.Taps:
        packed, apart = (probing.through(stack, *each)[0] for each in (rows, alone))
        return {name: probing.gaps(apart[name], packed[name][0, columns]) for name in packed}

    gaps = jax.device_get(jax.jit(compare)(stack))
    for place in probing.places_of(stack):
        for text, position in np.argwhere((gaps[place.tap] > _ALONE_TOLERANCE) & real)[:1]:
            yield (
                f"{place.describe(stack.config)}: the token at position {position} of a text, which is "
                f"at index {columns[text, position]} of a packed row of {length}, is "
                f"{gaps[place.tap][text, position]:.2%} off what it is alone in a row of {real.shape[1]}. "
                + _INDEX
                + " In cross-attention that holds for the source too." * (place.sublayer == CROSS)
            )
