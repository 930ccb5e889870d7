"""A small stack of a config's parts, on which to find out what they really do."""

import concurrent.futures
import dataclasses
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from attn_jax.config import ModelConfig
from attn_jax.errors import UserError
from attn_jax.models import scanning
from attn_jax.models.block import SUBLAYERS
from attn_jax.models.context import Watcher, watched
from attn_jax.models.embeddings import Tokens
from attn_jax.models.parts import LayerUnknown, parts_of
from attn_jax.models.weights import named_weights, trained_names, with_weights

Result = TypeVar("Result")
Taps = dict[str, Array]
SOURCE = 12  # tokens
_CLOSED, _SATURATED = 0.01, 4.0  # a gate that is a factor, and one that goes through a sigmoid
_WIDEST, _HEAD_WIDTH = 128, 8


class Place(NamedTuple):
    """A tap between two parts, and the part that comes before it."""

    tap: str
    sublayer: str | None
    """None for a norm."""
    part: type

    def describe(self, config: ModelConfig) -> str:
        names = {part: name for name, part in parts_of(config).items()}
        name = (
            names.get(self.part, self.part.__name__)
            if self.sublayer
            else f"model.norm={config.norm}"
        )
        return f"{name}, at {self.tap.removesuffix('.output') if self.sublayer else self.tap}"


def outside_any_trace(work: Callable[[], Result]) -> Result:
    """In true float32. A new thread knows nothing of the caller's transformations, or of its mesh."""

    def precisely() -> Result:
        with jax.default_matmul_precision("highest"):
            return work()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(precisely).result()


def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """Traced anew. JAX would keep an old trace, though a variable that a part reads has changed."""
    return jax.jit(lambda *arguments: function(*arguments))


def plain(config: ModelConfig) -> ModelConfig:
    """Without what only says how it is computed, and without dropout."""
    rates: dict[str, Any] = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0)
    return dataclasses.replace(
        config,
        **rates,
        dtype="float32",
        backend="auto",
        remat=False,
        remat_keeps="nothing",
        scan=False,
    )


def small_config(config: ModelConfig, *, decoder: bool, cross: bool) -> ModelConfig:
    """As narrow as its parts allow, and as deep as it takes to have every kind of layer."""
    config = narrow = plain(config)
    if config.d_model > _WIDEST:
        width, heads = config.heads * _HEAD_WIDTH, {"d_k": config.d_k, "d_v": config.d_v}
        sizes: dict[str, Any] = {name: size and _HEAD_WIDTH for name, size in heads.items()}
        narrow = dataclasses.replace(config, d_model=width, d_ff=2 * width, **sizes)
    try:
        return _shallow(narrow, decoder, cross)
    except Exception:  # an option may suit only the real width, which shows any other fault too
        return _shallow(config, decoder, cross)


def _shallow(config: ModelConfig, decoder: bool, cross: bool) -> ModelConfig:
    stack = jax.eval_shape(lambda: new_stack(config, decoder, cross))
    forms = [scanning.form_of(scanning.unnumbered(block)) for block in stack.layers]
    listed = max(len(names.split(",")) for names in (config.attention, config.feed_forward))
    depth = max(2, listed, *(forms.index(form) + 1 for form in forms))
    depths = {k: min(depth, getattr(config, k)) for k in ("encoder_layers", "decoder_layers")}
    shallow = dataclasses.replace(config, **depths)  # type: ignore[arg-type]

    def run() -> Any:
        stack = new_stack(shallow, decoder, cross)
        stack.layers = nnx.List(list(map(scanning.unnumbered, stack.layers)))
        return through(
            stack, *random_rows(stack, np.ones((1, min(64, config.max_length)), np.int32))
        )[0]

    try:
        jax.eval_shape(run)
    except LayerUnknown:  # then any layer may differ from the others
        return config
    return shallow


def new_stack(config: ModelConfig, decoder: bool, cross: bool) -> Any:
    from attn_jax.models.stack import Stack  # which probes its own parts before it decodes

    return Stack(
        config, decoder=decoder, cross=cross, rngs=nnx.Rngs(jax.random.key(0, impl="threefry2x32"))
    )


def moved_stack(config: ModelConfig, decoder: bool, cross: bool) -> Any:
    return moved(jax.jit(lambda: new_stack(config, decoder, cross))())


def moved(model: Any) -> Any:
    """With its weights moved from their start, since a closed gate would hide what lies behind it.

    The others only shrink, so that a rate stays below 1 and a scale positive.
    """
    weights = {name: np.asarray(array) for name, array in named_weights(model).items()}
    for name in trained_names(model):
        start, random = weights[name], np.random.RandomState(zlib.crc32(name.encode()))
        inputs = start.shape[0] if start.ndim > 1 else 1
        fresh = random.uniform(0.2, 0.8, start.shape) * inputs**-0.5
        fresh *= random.choice([-1, 1], start.shape) if start.ndim > 1 else 1
        largest = np.abs(start).max(initial=0)
        shrunk = start * random.uniform(0.5, 1, start.shape) * _SATURATED / max(largest, _SATURATED)
        weights[name] = np.where((start == 0) | (largest < _CLOSED), fresh, shrunk).astype(
            start.dtype
        )
    return with_weights(model, jax.device_put(weights))


class Rows(NamedTuple):
    """A stack's inputs. Only a decoder with cross-attention has a source."""

    x: Any
    tokens: Tokens
    memory: Any = None
    memory_segments: Any = None


def random_rows(stack: Any, segments: np.ndarray, seed: int = 0) -> Rows:
    """A third of each row's source belongs to each of its first three texts, where it has them."""
    random, width = np.random.RandomState(seed), stack.config.d_model
    starts = np.diff(segments, axis=1, prepend=-1) != 0
    places = np.arange(segments.shape[1], dtype=np.int32)
    positions = (places - np.maximum.accumulate(starts * places, axis=1)) * (segments != 0)
    x, tokens = (
        np.float32(random.randn(*segments.shape, width)),
        Tokens(segments, segments, positions),
    )
    if not stack.cross:
        return Rows(x, tokens)
    thirds = np.arange(SOURCE, dtype=np.int32) * 3 // SOURCE + 1
    sources = thirds * (thirds <= segments.max(axis=1, keepdims=True))
    return Rows(x, tokens, np.float32(random.randn(len(segments), SOURCE, width)), sources)


def through(stack: Any, *rows: Any, key: Any = None) -> tuple[Taps, Watcher]:
    """What is between each two parts in a whole pass, and all else that they gave out."""
    x, tokens, memory, segments = rows
    return tapped(
        stack, lambda own: own(x, tokens, memory=memory, memory_segments=segments, key=key)
    )


def tapped(stack: Any, call: Callable[[Any], Array]) -> tuple[Taps, Watcher]:
    watcher = Watcher(read=[place.tap for place in places_of(stack)], scalars=True)
    last = call(watched(stack, watcher))
    return watcher.activations | {f"{stack.role}.output": last}, watcher


def places_of(stack: Any) -> Iterator[Place]:
    """In the order in which they are computed."""
    norm = parts_of(stack.config)[f"model.norm={stack.config.norm}"]
    for number, block in enumerate(stack.layers):
        for name in (name for name in SUBLAYERS if hasattr(block, name)):
            yield Place(f"{stack.role}.layers.{number}.{name}.input", None, norm)
            yield Place(
                f"{stack.role}.layers.{number}.{name}.output", name, type(getattr(block, name))
            )
        yield Place(f"{stack.role}.layers.{number}.output", None, norm)
    yield Place(f"{stack.role}.output", None, norm)


def gaps(found: Array, expected: Array) -> Array:
    """How far each token's vector is from what it should be, as a share of a typical number there.

    What should not be finite anyway is another check's to find.
    """
    known = jnp.isfinite(expected)
    size = jnp.sqrt((jnp.where(known, expected, 0) ** 2).sum() / jnp.maximum(known.sum(), 1))
    gap = jnp.where(known, jnp.nan_to_num(abs(found - expected), nan=jnp.inf), 0)
    return gap.max(axis=-1) / jnp.maximum(size, 1e-20)


def refusal(config: ModelConfig, check: str, detail: str) -> UserError:
    allowed = ",".join([*config.allow_failing, check])
    return UserError(
        f"{detail} If the idea does that on purpose, set model.allow_failing={allowed}."
    )
