"""The interface of a block's parts, and the names by which a config chooses them."""

import collections
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.errors import UserError, suggestion
from attn_jax.models.context import Context
from attn_jax.ops.device import current_device

Role = Literal["encoder", "decoder", "cross"]
Kind = Literal["attention", "feed_forward", "norm"]
"""Each is the `model` key that names such a part."""
KINDS: tuple[Kind, ...] = ("attention", "feed_forward", "norm")
Subclass = TypeVar("Subclass", bound=type)

REGISTERED = collections.defaultdict[Kind, dict[str, type["Part"]]](dict)
_GIVEN_TO_ALL = ("role", "layer", "rngs")


class LayerUnknown(UserError):
    """One turn of a scan serves many layers."""


class Part(nnx.Module):
    """A piece of a block that a config chooses by name: a mixer, a feed-forward layer or a norm.

    A subclass's `__init__` takes `(config, **options)`, passes them on, and makes its weights with
    `options["rngs"]`. Any other argument that it names is set by the key `model.options.NAME`.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        role: Role = "encoder",
        layer: int = 0,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.config, self.role = config, role
        self._layer: int | None = layer

    @property
    def layer(self) -> int:
        """Its block's place in the stack, from 0."""
        if self._layer is None:
            raise LayerUnknown(
                f"{type(self).__name__} reads self.layer, which one turn of a scan over layers "
                "cannot know. Set model.scan=false."
            )
        return self._layer

    @layer.setter
    def layer(self, value: Any) -> None:
        self._layer = value


class Mixer(Part):
    """Whatever stands where self-attention stands. Define `mix`, and name it with `register_attention`.

    Without `empty_state` and `step`, decoding computes this layer again from its stored inputs.
    """

    causal_only: ClassVar[bool] = False
    """Set it where a token can only ever see earlier ones. An encoder then refuses the part."""

    def __init__(self, config: ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self._window = config.window_in(self.layer)
        self._rotary_base = config.rotary_base_in(self.layer)

    def mix(
        self, x: Float[Array, "rows length d_model"], context: Context
    ) -> Float[Array, "rows length d_model"]:
        """No text of a row may reach another, and in a decoder no token may see a later one."""
        raise NotImplementedError

    def empty_state(self, rows: int, length: int) -> Any:
        """What `step` starts a text of up to `length` tokens from: any pytree, with rows first."""
        raise NotImplementedError

    def step(
        self, x: Float[Array, "rows 1 d_model"], state: Any, context: Context
    ) -> tuple[Float[Array, "rows 1 d_model"], Any]:
        """What `mix` gives for one more token of each row, and the next state.

        `context.mask` and `context.bias` are for keys that the state holds at their positions.
        """
        raise NotImplementedError

    def empty_slots(self, rows: int, length: int, *shape: int) -> Float[Array, "rows slots ..."]:
        """For `context.append`: room for an array for each token that this layer's window holds."""
        slots = slots_for(length, self._window)
        return jnp.zeros((rows, slots, *shape), activation_dtype(self.config))

    def rotate(
        self,
        x: Float[Array, "rows length heads width"],
        positions: Int[Array, "rows length"] | None,
    ) -> Float[Array, "rows length heads width"]:
        """With this layer's rotary positions. Give it `context.rotary`, which may be None."""
        if positions is None:
            return x
        config, scaling = self.config, None
        if config.rotary_scaling and config.rotary_factor:
            sizes = config.rotary_length, config.rotary_turns, config.rotary_gain
            scaling = ops.RotaryScaling(config.rotary_scaling, config.rotary_factor, *sizes)
        return ops.rotary_positions(x, positions, base=self._rotary_base, scaling=scaling)


def slots_for(length: int, window: int | None) -> int:
    """How many of a text's tokens its last one can see."""
    return length if window is None else min(length, window + 1)


def activation_dtype(config: ModelConfig) -> DTypeLike:
    return jnp.dtype(current_device().activations if config.dtype == "auto" else config.dtype)


def defines(kind: type, base: type, *methods: str) -> bool:
    """Whether a subclass of `base` has its own version of any of these."""
    return any(getattr(kind, name) is not getattr(base, name) for name in methods)


def is_built_in(definition: Any) -> bool:
    """Of a class or a function. The tests hold ours to what the audit checks in a user's."""
    return definition.__module__.startswith("attn_jax.")


def is_replaceable(part: type) -> bool:
    """Users had the names in `variants/` before we did, and their stored runs must still open."""
    return not part.__module__.startswith("attn_jax.models.")


def part_class(kind: Kind, config: ModelConfig, layer: int = 0) -> type[Part]:
    """A list of names is repeated through the depth."""
    names = getattr(config, kind).split(",")
    if (name := names[layer % len(names)]) not in REGISTERED[kind]:
        raise UserError(
            f"Unknown model.{kind} {name!r}. {suggestion(name, REGISTERED[kind])} If it is your "
            "own, first import the code that registers it: in a command, with --import FILE."
        )
    return REGISTERED[kind][name]


def parts_of(config: ModelConfig) -> dict[str, type[Part]]:
    """Each that the config names, under a name such as `model.attention=softmax`."""
    return {
        f"model.{kind}={name}": part_class(kind, config, place)
        for kind in KINDS
        for place, name in enumerate(getattr(config, kind).split(","))
    }


def own_parts(config: ModelConfig) -> dict[str, type[Part]]:
    """Those of `parts_of` that a user wrote."""
    return {name: part for name, part in parts_of(config).items() if not is_built_in(part)}


def make_part(
    part: type[Part], config: ModelConfig, role: Role, layer: int, rngs: nnx.Rngs | None
) -> Any:
    if role == "encoder" and issubclass(part, Mixer) and part.causal_only:
        name = next((k for k, v in parts_of(config).items() if v is part), part.__name__)
        raise UserError(
            f"{name} only looks back, so an encoder would miss all that follows a token. Use it in "
            "a causal model, such as gpt-tiny, or choose an attention that looks both ways."
        )
    own = {name: config.options[name] for name in options_of(part) if name in config.options}
    made = part(config, role=role, layer=layer, rngs=rngs, **own)
    if not is_built_in(part) and jax.tree.leaves(nnx.state(made, nnx.RngState)):
        raise UserError(
            f"{part.__name__} holds a random stream, as nnx.Dropout does, which no step would move "
            "on. Use context.key, as in aj.ops.dropout(x, rate, context.key)."
        )
    return made


def check_names(config: ModelConfig) -> None:
    """Refuses a part that no layer would have, and an option that no part would get."""
    depth = max(1, config.encoder_layers, config.decoder_layers)
    for kind in KINDS:
        if (count := len(getattr(config, kind).split(","))) > depth:
            raise UserError(f"model.{kind} lists {count} parts, and there are only {depth} layers.")
    known = {name for part in parts_of(config).values() for name in options_of(part)}
    for name in sorted(config.options.keys() - known):
        raise UserError(
            f"model.options.{name} is for a part whose __init__ names it, and this model has none. "
            + (suggestion(name, known) if known else "Its parts take no options.")
        )


def register_feed_forward(name: str) -> Callable[[Subclass], Subclass]:
    """A decorator for a `Part` with `__call__(self, x, context)`. `model.feed_forward` can then name it."""
    return registering("feed_forward", name, Part, "__call__(self, x, context)")


def register_norm(name: str) -> Callable[[Subclass], Subclass]:
    """A decorator for a `Part` with `__call__(self, x)`. `model.norm` can then name it."""
    return registering("norm", name, Part, "__call__(self, x)")


def registering(kind: Kind, name: str, base: type, *methods: str) -> Callable[[Subclass], Subclass]:
    """A decorator that first checks the class for these methods, each written as its `def` would be."""
    if not isinstance(name, str) or not name or "," in name or name != name.strip():
        raise UserError(f'register_{kind} takes a name without commas: @register_{kind}("mine").')

    def register(part: Any) -> Any:
        what = f"The {kind.replace('_', '-')} {name}"
        if not (isinstance(part, type) and issubclass(part, base)):
            raise UserError(f"{what} must be a subclass of aj.models.{base.__name__}.")
        if name in REGISTERED[kind] and not is_replaceable(REGISTERED[kind][name]):
            raise UserError(
                f"{what} is built in, and stored models rely on it. Choose another name."
            )
        options = dict.fromkeys([*_GIVEN_TO_ALL, *options_of(part)])
        check_call(what, "__init__(self, config, **options)", part.__init__, 2, *options)
        for method in methods:
            function = inspect.getattr_static(part, method.partition("(")[0], None)
            check_call(what, method, function, method.count(",") + 1 - method.count("**"))
        REGISTERED[kind][name] = cast(type[Part], part)
        return part

    return register


def check_call(what: str, wanted: str, function: Any, positional: int, *keywords: str) -> None:
    try:
        inspect.signature(function).bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError as error:
        raise UserError(f"{what} must have {wanted}: {error}.") from None


def options_of(part: type) -> list[str]:
    """The arguments after `config` that its `__init__` names, or that of a class which it extends."""
    names = [
        each.name
        for owner in part.__mro__
        if issubclass(owner, Part) and "__init__" in vars(owner)
        for each in list(inspect.signature(owner.__init__).parameters.values())[2:]
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    ]
    return [name for name in dict.fromkeys(names) if name not in _GIVEN_TO_ALL]
