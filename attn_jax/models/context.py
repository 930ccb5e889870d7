"""What a part is told about its input, and the one way by which anything but its output leaves."""

import dataclasses
import fnmatch
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.errors import UserError

Model = TypeVar("Model")
Patch = ArrayLike | Callable[[Array], ArrayLike]
Slots = TypeVar("Slots")
Found = dict[tuple[str, str], Array]
"""What has left one block, by its kind ("tap", "log" or "loss") and its name within the block."""


@dataclasses.dataclass(eq=False)
class Watcher:
    """What a caller wants of a model's layers, and afterwards what they gave. See `watched`."""

    read: Sequence[str] = ()
    """Patterns of the names of taps."""
    patch: Mapping[str, Patch] = dataclasses.field(default_factory=dict)
    """By such patterns too. A tap gets all that match it, in order."""
    scalars: bool = False
    """Whether to take what the parts log, and the losses that they add."""
    activations: dict[str, Array] = dataclasses.field(default_factory=dict)
    logged: dict[str, tuple[Array, Array]] = dataclasses.field(default_factory=dict)
    """Each value times the number of tokens that it is of, and that number."""
    losses: dict[str, tuple[Array, Array]] = dataclasses.field(default_factory=dict)
    offered: dict[str, None] = dataclasses.field(default_factory=dict)
    """The name of every tap that a pass came to, in order."""
    standing: Mapping[str, Patch] = dataclasses.field(default_factory=dict)
    """The patches that the model itself carries, which come first."""

    def reads(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.read)

    def patches(self, name: str) -> list[Patch]:
        every = (*self.standing.items(), *self.patch.items())
        return [patch for pattern, patch in every if fnmatch.fnmatchcase(name, pattern)]

    def take(self, block: str, found: Found, segments: Int[Array, "rows length"]) -> None:
        for (kind, name), value in found.items():
            if kind == "tap":
                self.activations[f"{block}.{name}"] = value
                continue
            sums, tokens = self.logged if kind == "log" else self.losses, (segments != 0).sum()
            total, count = sums.get(f"{block}.{name}", (0.0, 0.0))
            sums[f"{block}.{name}"] = total + value * tokens, count + jnp.float32(tokens)


def watched(model: Model, watcher: Watcher) -> Model:
    """A copy that reports to `watcher`. Make both inside the function that is transformed."""
    copy = jax.tree.map(lambda array: array, model)
    stacks = [getattr(copy, name) for name in ("encoder", "decoder") if hasattr(copy, name)]
    for stack in stacks or [copy]:
        stack.watcher = watcher
    return copy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """What a part is told about the rows of tokens that it is given."""

    positions: Int[Array, "rows length"]
    """Each token's place in its own text. A text starts where this is 0."""
    segments: Int[Array, "rows length"]
    """Which of its row's texts each token belongs to; 0 is padding."""
    mask: ops.Mask | ArrayLike | None = None
    """Who may see whom in this layer: a `Mask` of the texts' borders, causality and its window."""
    bias: Float[Array, "... heads query key"] | None = None
    """With `model.positions=relative`: to add to the scores."""
    score: Callable[[Array, ops.At], Array] | None = None
    """A score function, which a subclass of `MultiHeadAttention` may hand to the methods of its base."""
    key: PRNGKeyArray | None = None
    """This part's own random key in training, and else None."""
    shared: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What is put here, later layers of the same pass can read. Arrays are `[rows, length, ...]`."""

    rotary: Int[Array, "rows length"] | None = None
    """The positions, if queries and keys are to be rotated by them."""

    # The rest is between a stack and its own layers.
    sight: Callable[[int], dict[str, Any]] | None = None
    """In a mixer's own step: the mask and the bias for a state with this many slots."""
    remember: Callable[[Any], Any] = lambda new: new
    """From these tokens' keys and values to all that they attend to: in decoding, a cache's too."""
    watcher: Watcher | None = None
    found: Found = dataclasses.field(default_factory=dict)
    block: str = ""
    """Such as `decoder.layers.3`."""
    part: str = ""
    """Such as `self_attention`."""

    def replace(self, **changes: Any) -> "Context":
        """A copy with other values of these fields."""
        return dataclasses.replace(self, **changes)

    def append(self, state: Slots, new: Slots) -> tuple[Slots, "Context"]:
        """In a mixer's `step`: puts this token's arrays in the place of the oldest ones.

        Those of `state` are `[rows, slots, ...]`, and those of `new` are `[rows, 1, ...]`. Returns the
        new state, and a context whose mask and bias are for its slots.
        """
        if self.sight is None:
            raise UserError("context.append is for a mixer's step, and not for its mix.")
        rows, slots = jax.tree.leaves(state)[0].shape[:2]
        place = jnp.arange(rows), self.positions[:, 0] % slots
        state = jax.tree.map(
            lambda old, a: old.at[place].set(a[:, 0].astype(old.dtype)), state, new
        )
        return state, self.replace(**self.sight(slots))

    def tap(self, name: str, x: Array) -> Array:
        """`x`, or what a caller patches in. It can be read as `decoder.layers.3.PART.NAME`."""
        if self.watcher is None or not self.is_tapped(name):
            return x
        whole = f"{self.block}.{self._own(name)}"
        for patch in self.watcher.patches(whole):
            x = _fitted(patch(x) if callable(patch) else patch, x, whole)
        if self.watcher.reads(whole):
            self.found["tap", self._own(name)] = x
        return x

    def is_tapped(self, name: str) -> bool:
        """Whether a caller reads or patches this tap, for one that takes work to compute."""
        if self.watcher is None:
            return False
        self.watcher.offered[whole := f"{self.block}.{self._own(name)}"] = None
        return self.watcher.reads(whole) or bool(self.watcher.patches(whole))

    def log(self, name: str, value: Float[ArrayLike, ""]) -> None:
        """Puts a scalar in `metrics.jsonl`, as its mean over the tokens since the line before."""
        self._scalar("log", name, jax.lax.stop_gradient(value))

    def add_loss(self, name: str, value: Float[ArrayLike, ""]) -> None:
        """Adds a scalar to what training minimises, and logs it. No validation loss includes it."""
        self._scalar("loss", name, value)

    def _scalar(self, kind: str, name: str, value: ArrayLike) -> None:
        if jnp.ndim(value):
            raise UserError(
                f"{self.block}.{self._own(name)} has the shape {jnp.shape(value)}, and must be a "
                "scalar. Take its mean over the tokens where context.segments is not 0."
            )
        if self.watcher is not None and self.watcher.scalars:
            place = kind, self._own(name)
            before = self.found.get(place, 0) if kind == "loss" else 0
            self.found[place] = before + jnp.asarray(value, jnp.float32)

    def _own(self, name: str) -> str:
        return f"{self.part}.{name}".lstrip(".")


def _fitted(new: Any, old: Array, name: str) -> Array:
    """Only a number or one row is spread: other broadcasting would hide a text of another length."""
    is_array = isinstance(new, int | float) or hasattr(new, "shape")
    if not is_array or jnp.shape(new) not in (old.shape, (), old.shape[1:], (1, *old.shape[1:])):
        found = f"has the shape {jnp.shape(new)}" if is_array else f"is a {type(new).__name__}"
        raise UserError(
            f"The patch for {name} {found}, and must be an array of shape {old.shape}, one such row, "
            "or a number. To replace a part, give a function that returns the whole, such as "
            "lambda x: x.at[:, -1].set(0)."
        )
    return jnp.broadcast_to(jnp.asarray(new, old.dtype), old.shape)
