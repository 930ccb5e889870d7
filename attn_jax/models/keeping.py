"""What each part must keep, for steps of decoding to equal a whole pass. That is found, not claimed.

A user's part is first given the cheapest thing that could do: nothing, our cache of keys and values,
or its own state. Wherever steps then differ from a whole pass, it keeps its inputs instead.
"""

import dataclasses
import functools
import traceback
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from attn_jax.config import ModelConfig
from attn_jax.errors import first_line
from attn_jax.models import probing
from attn_jax.models.attention import KeysAndValues, MultiHeadAttention
from attn_jax.models.block import CONVOLUTION, SELF, Sublayer
from attn_jax.models.cache import Cache, Inputs, OwnState, Past, prompt_history
from attn_jax.models.embeddings import Tokens
from attn_jax.models.parts import Mixer, defines, is_built_in, own_parts
from attn_jax.models.passes import Keeps
from attn_jax.models.probing import Place

_LONGEST = 1024  # tokens: a window that goes by index shows only past its radius
_PARENTS = np.array([[1, 0], [1, 1], [1, 0], [0, 1]])  # of two beams, after each step
_TOLERANCE = 1e-3  # a recurrence and its steps add up in another order
_EXACT = 3e-5  # our cache changes nothing but rounding, and doubt only costs time


class Miss(NamedTuple):
    """Where steps first differed from a whole pass."""

    place: Place
    kept: type | None
    how: str


class Finding(NamedTuple):
    keeps: Keeps
    misses: list[Miss]
    decodes: bool
    """If not, nothing that could be kept mends the last miss."""

    def describe_last(self, config: ModelConfig) -> str:
        place, _, how = self.misses[-1]
        return (
            f"{place.describe(config)} cannot be decoded a token at a time: {how}. It may see later "
            "tokens, a norm may mix tokens, or an array in context.shared is not [rows, length, ...]."
        )


def kept_by(stack: Any) -> Keeps:
    if stack.keeps is not None:
        return dict(stack.keeps)
    keeps, config = _cheapest(stack), stack.config
    if not own_parts(config) and all(is_built_in(part) for _, part in keeps):
        return keeps
    found = find(config, stack.cross)
    if not (found.decodes or {"causality", "decoding"} & set(config.allow_failing)):
        raise probing.refusal(config, "decoding", found.describe_last(config))
    # A part that was put there by hand, or whose name has since gone to another, was not tried.
    return {
        k: kind if is_built_in(k[1]) else found.keeps.get(k, Inputs) for k, kind in keeps.items()
    }


def trail_shapes(stack: Any, dtype: Any) -> Any:
    """Of what `stack.read` gives. Any part but the paper's must be traced for that."""
    config, mixers = stack.config, {type(m.part) for b in stack.layers for m in b.mixers()}
    if mixers <= {MultiHeadAttention} and not own_parts(config):
        widths = config.key_width, config.value_width
        shapes: Any = [jax.ShapeDtypeStruct((1, config.key_heads, 1, n), dtype) for n in widths]
        return ({SELF: KeysAndValues(*shapes)},) * len(stack.layers)

    def read() -> Past:  # of as many as the probe had, which the parts are known to take
        ones = jnp.ones((1, min(config.max_length, _LONGEST)), jnp.int32)
        x = jnp.zeros((*ones.shape, config.d_model), dtype)
        memories = stack.memories(x, ones) if stack.cross else ()
        return stack.read(x, Tokens.padded(ones), memories=memories, memory_segments=ones)

    return jax.eval_shape(read)


def find(config: ModelConfig, cross: bool, *, afresh: bool = False) -> Finding:
    if afresh:
        _found.cache_clear()
    return _found(
        dataclasses.replace(probing.plain(config), vocab_size=None),
        cross,
        tuple(own_parts(config).values()),
    )


@functools.lru_cache(maxsize=32)
def _found(config: ModelConfig, cross: bool, parts: tuple[type, ...]) -> Finding:
    """`parts` tells a notebook's cell from the same cell run again."""

    def work() -> Finding:
        stack = probing.moved_stack(
            probing.small_config(config, decoder=True, cross=cross), True, cross
        )
        keeps, misses = dict(_cheapest(stack)), list[Miss]()
        whole = probing.compiled(_whole)(stack)
        while miss := _first_miss(stack, keeps, whole):
            misses.append(miss)
            if miss.place.sublayer is None or miss.kept is Inputs or is_built_in(miss.place.part):
                return Finding(dict.fromkeys(keeps, Inputs), misses, False)
            keeps[miss.place.sublayer, miss.place.part] = Inputs
        return Finding(keeps, misses, True)

    return probing.outside_any_trace(work)


def _cheapest(stack: Any) -> Keeps:
    def kept(name: str, part: type) -> type | None:
        if name not in (SELF, CONVOLUTION):
            return None
        if defines(part, Mixer, "step"):
            return OwnState
        return KeysAndValues if issubclass(part, MultiHeadAttention) else Inputs

    parts = [(name, part) for _, name, part in probing.places_of(stack) if name]
    parts += [(each.name, type(each.part)) for block in stack.layers for each in block.mixers()]
    return {part: kept(*part) for part in parts}


def _texts(stack: Any) -> tuple[probing.Rows, Any, np.ndarray]:
    """Two sentences of two beams each, as four rows; the prompts' lengths; and each step's place."""
    steps = len(_PARENTS)
    length = max(steps, min(stack.config.max_length, _LONGEST))
    prompts = np.array([length - steps, 0])
    ends = np.repeat(prompts + steps, 2)[:, None]
    rows = probing.random_rows(stack, (np.arange(length) < ends).astype(np.int32))
    for sentence, prompt in enumerate(prompts):  # its beams part with the second reordering
        rows.x[2 * sentence + 1, : prompt + 2] = rows.x[2 * sentence, : prompt + 2]
    if stack.cross:
        rows.memory[1::2] = rows.memory[::2]
    return rows, prompts, ends - steps + np.arange(steps)


def _whole(stack: Any) -> probing.Taps:
    rows, _, places = _texts(stack)
    return jax.tree.map(
        lambda a: a[np.arange(4)[:, None], places], probing.through(stack, *rows)[0]
    )


def _in_steps(stack: Any) -> probing.Taps:
    """As `_whole`: after a prompt, and with beams that change places and split."""
    (x, tokens, memory, sources), prompts, places = _texts(stack)
    length, memories = x.shape[1], stack.memories(memory[::2], sources[::2]) if stack.cross else ()
    valid = np.arange(length) < prompts[:, None]
    sources = sources[::2] if stack.cross else np.zeros((2, 0), np.int32)
    given = {"memories": memories, "memory_segments": sources}
    trail = stack.read(x[::2], Tokens.padded(tokens.ids[::2], valid), **given)
    past = stack.with_room(stack.past_after(trail, jnp.asarray(prompts), 2, length), 2, length)
    cache = Cache(memories, sources != 0, past, prompt_history(prompts, length, 2), prompts)

    # Which beam each of the two final texts is in at each step, from the last back.
    beams = [np.arange(2)]
    for parents in _PARENTS[::-1]:
        beams.insert(0, parents[beams[0]])
    step, text = np.arange(len(_PARENTS))[:, None], np.arange(2)
    inputs = np.ones((len(_PARENTS), 2, 2, x.shape[-1]), np.float32)
    of_texts = x[np.arange(4)[:, None], places].reshape(2, 2, len(_PARENTS), -1)
    inputs[step, :, beams[:-1]] = of_texts[:, text, step].transpose(1, 2, 0, 3)

    def take_step(cache: Cache, given: Any) -> tuple[Cache, probing.Taps]:
        after = []

        def call(own: Any) -> Any:
            y, cache_after = own.step(given[0], cache)
            after.append(cache_after)
            return y

        taps = probing.tapped(stack, call)[0]
        return after[0].reorder(jnp.stack([given[1]] * 2)), taps

    taps = jax.lax.scan(take_step, cache, (inputs, _PARENTS))[1]
    return jax.tree.map(
        lambda a: (
            a[step, :, np.array(beams[:-1])].transpose(2, 1, 0, 3).reshape(4, len(_PARENTS), -1)
        ),
        taps,
    )


def _first_miss(stack: Any, keeps: Keeps, whole: probing.Taps) -> Miss | None:
    stack = jax.tree.map(lambda array: array, stack)
    stack.keeps, places = tuple(keeps.items()), list(probing.places_of(stack))

    def miss(place: Place, how: str) -> Miss:
        return Miss(place, keeps.get((place.sublayer or "", place.part)), how)

    try:
        gaps = jax.jit(lambda stack: jax.tree.map(probing.gaps, _in_steps(stack), whole))(stack)
    except Exception as error:  # it needs as many keys as queries, say
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        called = [
            each for f in frames for each in f.f_locals.values() if isinstance(each, Sublayer)
        ]
        culprit = (called[-1].name, type(called[-1].part)) if called else None
        place = next((place for place in places if place[1:] == culprit), places[-1])
        return miss(place, f"a step raises {type(error).__name__} ({first_line(error)})")
    positions = _texts(stack)[2]
    for before, place in zip([None, *places], places, strict=False):
        tolerance = _TOLERANCE
        if before and place.sublayer and not is_built_in(place.part):
            is_ours = keeps[place.sublayer, place.part] in (None, KeysAndValues)
            tolerance = min(tolerance, _EXACT + 10 * gaps[before.tap].max() if is_ours else 1)
        if (wrong := np.asarray(gaps[place.tap]) > tolerance).any():
            row, step = max(np.argwhere(wrong).tolist(), key=lambda at: (at[0] // 2, -at[1]))
            return miss(
                place,
                f"the step at position {positions[row, step]}, after a prompt of {positions[row, 0]} "
                f"tokens, is {float(gaps[place.tap][row, step]):.2%} off the whole pass",
            )
    return None
