"""What the residual stream says by the direct path: each head's share of a logit, and the logit lens."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from attn_jax.errors import UserError
from attn_jax.inspection.running import Measure, attentions, logits_of, through
from attn_jax.inspection.subject import Subject, measured, slope_of
from attn_jax.models.layers import Norm

_RESIDUALS = {
    "self_attention": "self_residual",
    "cross_attention": "cross_residual",
    "feed_forward": "feed_forward_residual",
}


def head_shares(
    subject: Subject, measure: Measure, kind: str | None, head: str | None
) -> tuple[Float[np.ndarray, "layer head"], dict[str, float]]:
    """With all else that adds up to the measure. Each norm is held at the scale that it found."""
    names = attentions(subject.model, kind)
    if not names[0].startswith(_last_stack(subject.model).role):
        raise UserError(
            "An encoder's heads reach a decoder's logits by no direct path. Patch them."
        )
    outputs, found = _read(subject)
    logits, back = jax.vjp(lambda outputs: subject.logits_from(outputs, head), outputs)
    (direction,) = back(slope_of(measure, logits))
    heads, others = jax.device_get(_shares(subject, found, direction))

    # What the output layer adds by itself; for one that is not linear, all that its slope leaves out.
    others = {name: float(share) for name, share in others.items()}
    others["biases"] += measured(measure, logits) - float((direction * outputs).sum())
    for name in heads.keys() - set(names):
        others["other attention"] += float(heads[name].sum())
    width = max((len(heads[name]) for name in names if name in heads), default=1)
    shares = np.stack([heads.get(name, np.full(width, np.nan)) for name in names])
    return shares, others


@functools.partial(jax.jit, static_argnums=1)
def logit_lens(subject: Subject, head: str | None) -> Float[Array, "layer rows ..."]:
    """The logits, were each layer the last."""
    model, stack = subject.model, _last_stack(subject.model)
    names = [f"{stack.role}.layers.{n}.output" for n in range(len(stack.layers))]
    outputs, found = through(model, subject.tokens, names, {})
    subject.logits_from(outputs, head)  # which refuses a model that has none
    norm = stack.final_norm or (lambda x: x)
    every: Any = [logits_of(model, norm(found[name]), subject.tokens[-1], head) for name in names]
    return jnp.stack(every)


def _last_stack(model: Any) -> Any:
    return model.decoder if hasattr(model, "decoder") else model.encoder


@jax.jit
def _read(subject: Subject) -> tuple[Array, Any]:
    role = _last_stack(subject.model).role
    outputs, found = through(subject.model, subject.tokens, f"{role}.*", {})
    return outputs, {n: a for n, a in found.items() if n.endswith((".input", ".output", ".heads"))}


@jax.jit
def _shares(
    subject: Subject, found: dict[str, Array], direction: Array
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Carries the logit's direction down the residual stream, past each sub-layer's output."""
    stack, directions = _last_stack(subject.model), {}
    others = dict.fromkeys(
        ("embeddings", "feed-forward", "other attention", "biases"), jnp.zeros(())
    )

    def before(norm: Any, x: Array, direction: Array) -> Array:
        if type(norm) is not Norm:
            raise UserError(f"{type(norm).__name__} is not known to be linear, but for its scale.")
        others["biases"] += 0 if norm.bias is None else (direction * norm.bias[...]).sum()
        x, direction = (
            a - norm.centres * a.mean(axis=-1, keepdims=True)
            for a in (jnp.float32(x), direction * norm.scale[...])
        )
        return direction * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + norm.epsilon)

    layers = [f"{stack.role}.layers.{n}" for n in range(len(stack.layers))]
    if stack.final_norm is not None:
        direction = before(stack.final_norm, found[f"{layers[-1]}.output"], direction)
    for layer, block in reversed(list(zip(layers, stack.layers, strict=True))):
        for part in (part for part in reversed(_RESIDUALS) if hasattr(block, part)):
            name = f"{layer}.{part}"
            if not stack.config.pre_norm:
                # A mixer's own input may have been through a convolution.
                x = found[f"{layer if part == 'self_attention' else name}.input"]
                norm = getattr(block, _RESIDUALS[part]).norm
                direction = before(norm, x + found[f"{name}.output"], direction)
            directions[name] = direction
    others["embeddings"] = (direction * found[f"{layers[0]}.input"]).sum()

    def written(heads: dict[str, Array]) -> Array:
        """With every layer's heads given, each output depends on its own alone."""
        patch = {f"{name}.heads": value for name, value in heads.items()}
        patch |= {f"{name}.input": found[f"{name}.input"] for name in heads}
        outputs = through(
            subject.model, subject.tokens, [f"{name}.output" for name in heads], patch
        )
        return sum(
            ((directions[n] * outputs[1][f"{n}.output"]).sum() for n in heads), jnp.zeros(())
        )

    heads = {name: found[f"{name}.heads"] for name in directions if f"{name}.heads" in found}
    shares = jax.tree.map(
        lambda h, slope: (h * slope).sum((0, 1, 3)), heads, jax.grad(written)(heads)
    )
    for name, direction in directions.items():
        kind = (
            "feed-forward"
            if name.endswith("forward")
            else "biases"
            if name in heads
            else "other attention"
        )
        others[kind] += (direction * found[f"{name}.output"]).sum() - jnp.sum(shares.get(name, 0.0))
    return shares, others
