"""Audits a config's parts: on request, and before a run of a user's part spends anything."""

import dataclasses
import hashlib

import jax

from attn_jax import notices
from attn_jax.auditing.checks import Audit, audit_model, stacks_of
from attn_jax.auditing.leaks import layout
from attn_jax.config import Config, ModelConfig
from attn_jax.errors import UserError
from attn_jax.models import probing
from attn_jax.models.parts import is_replaceable, own_parts, parts_of
from attn_jax.runner.warm_start import without_data
from attn_jax.tasks.mixture import Mixture

_done = dict[object, Audit]()


def audit(config: Config) -> Audit:
    """Tries the config's parts on a small model, whose weights are moved away from their start.

    It looks for a token that sees a later one, another text or padding; for values and gradients that
    are not finite; and for steps of decoding that differ from a whole pass. It reads no data.
    """
    mixture = Mixture(without_data(config))
    return audit_model(mixture.config.model, _row_length(mixture))


def check_parts(mixture: Mixture) -> Audit | None:
    """None without a part of the user's.

    A sweep asks for each of its runs, so a verdict is kept for as long as the code is the same.
    """
    model = mixture.config.model
    if not (parts := own_parts(model)):
        if any(map(is_replaceable, parts_of(model).values())):  # which refuse what they cannot do
            jax.eval_shape(lambda: [probing.new_stack(model, *each) for each in stacks_of(model)])
        return None
    key = (
        dataclasses.replace(probing.plain(model), vocab_size=None),
        *parts.values(),
        _row_length(mixture),
        _program(model),
    )
    if key not in _done:
        if _program(model) != key[-1]:
            raise UserError(
                f"{' or '.join(parts)} draws numbers that train.seed does not fix, so no two hosts or "
                'starts would agree. Draw them from options["rngs"], or from a generator with a seed.'
            )
        notices.say(f"Auditing {' and '.join(parts)}.")
        _done[key] = audit_model(model, _row_length(mixture))
        for remark in _done[key].remarks:
            notices.say(remark)
    _done[key].raise_if_failed(model)
    return _done[key]


def _row_length(mixture: Mixture) -> int:
    return min(task.data.row_length for task in mixture.tasks.values())


def _program(model: ModelConfig) -> str:
    """Changes with a notebook's variable that a part reads, as the part's class does not."""

    def run() -> object:
        stack = probing.new_stack(probing.plain(model), *stacks_of(model)[-1])
        return probing.through(
            stack, *probing.random_rows(stack, layout(min(64, model.max_length)))
        )[0]

    text = probing.outside_any_trace(lambda: jax.jit(run).lower().as_text())
    return hashlib.sha256(text.encode()).hexdigest()
