"""The audit's checks, on each stack of a model."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from attn_jax.auditing import leaks, numbers
from attn_jax.config import ModelConfig
from attn_jax.errors import first_line
from attn_jax.models import keeping, probing
from attn_jax.models.cache import Inputs, OwnState

LONGEST = 128  # tokens of a row, each of which is changed in turn
_PASSED = {
    "causality": "No token of a decoder depends on a later one.",
    "isolation": "No text depends on another, or on padding, and packed texts equal those alone.",
    "finiteness": "Values and gradients are finite, also for rows of padding.",
    "decoding": "Steps equal the whole pass, also after a prompt and when beams change places.",
    "gradients": "Every weight gets a gradient.",
    "precision": "In a bfloat16 model, every part returns bfloat16.",
    "memory": "The largest array grows no faster than the length.",
}


@dataclasses.dataclass(frozen=True)
class AuditCheck:
    """One check of an audit. The last three only report, and so always pass."""

    name: str
    """causality, isolation, finiteness, decoding, gradients, precision or memory."""
    passed: bool
    detail: str


@dataclasses.dataclass(frozen=True)
class Audit:
    """What `audit` returns."""

    passed: bool
    """Whether a run may start: every check has passed, or is in `model.allow_failing`."""
    checks: list[AuditCheck]

    def __str__(self) -> str:
        return "\n".join(
            f"{self._mark(check):<6}{check.name:<12}{check.detail}" for check in self.checks
        )

    def _mark(self, check: AuditCheck) -> str:
        return "FAIL" if not check.passed else "note" if check.detail in self.remarks else "ok"

    @property
    def remarks(self) -> list[str]:
        """What the checks that passed have to report."""
        return [c.detail for c in self.checks if c.passed and c.detail != _PASSED[c.name]]

    def raise_if_failed(self, config: ModelConfig) -> None:
        failed = [c for c in self.checks if not (c.passed or c.name in config.allow_failing)]
        if failed:
            details = " ".join(f"It fails the audit of {c.name}. {c.detail}" for c in failed)
            raise probing.refusal(
                config, ",".join(c.name for c in failed), f"This model is not trained. {details}"
            )


def stacks_of(config: ModelConfig) -> list[tuple[bool, bool]]:
    """For each: whether it is a decoder, and whether it has cross-attention."""
    encoder, decoder = bool(config.encoder_layers), bool(config.decoder_layers)
    return [(False, False)] * encoder + [(True, encoder)] * decoder


def audit_model(config: ModelConfig, row_length: int) -> Audit:
    def work() -> list[AuditCheck]:
        found = list[AuditCheck]()
        for decoder, cross in stacks_of(config):
            small = probing.small_config(config, decoder=decoder, cross=cross)
            stack = probing.moved_stack(small, decoder, cross)
            found += _findings(stack, config, max(16, min(row_length, LONGEST)))
        return found

    found = probing.outside_any_trace(work)
    checks = [_joined(name, [check for check in found if check.name == name]) for name in _PASSED]
    return Audit(all(c.passed or c.name in config.allow_failing for c in checks), checks)


def _joined(name: str, found: Sequence[AuditCheck]) -> AuditCheck:
    remarks = " ".join(dict.fromkeys(check.detail for check in found))
    return next(
        (c for c in found if not c.passed), AuditCheck(name, True, remarks or _PASSED[name])
    )


def _findings(stack: Any, config: ModelConfig, length: int) -> list[AuditCheck]:
    """Failures and remarks. A check that has neither has passed."""
    found = [AuditCheck(name, False, detail) for name, detail in leaks.leaks(stack, length).items()]
    fault, idle = numbers.not_finite_and_idle(stack, length)
    if fault:
        found.append(AuditCheck("finiteness", False, fault))
    if stack.role == "decoder" and any(check.name == "causality" for check in found):
        found.append(AuditCheck("decoding", True, "Not tried: no step can see a later token."))
    elif stack.role == "decoder":
        found += _decoding(config, stack.cross)
    if idle:
        names = ", ".join(f"{stack.role}.{name}" for name in idle[:6]) + ", ..." * (len(idle) > 6)
        found.append(AuditCheck("gradients", True, f"No gradient reaches {names}."))
    return found + list(_remarks(stack, length))


def _remarks(stack: Any, length: int) -> Iterator[AuditCheck]:
    """These try what the run may never ask for, so whatever a part raises is only reported."""
    try:
        for part in numbers.widening(stack, length):
            detail = f"{part} returns float32 in a bfloat16 model, which is rounded after it."
            yield AuditCheck("precision", True, detail)
    except Exception as error:
        yield AuditCheck("precision", True, f"A part does not run in bfloat16: {first_line(error)}")
    try:
        if (power := numbers.growth(stack)) > 1.2:
            detail = f"The largest array grows as the length to the power {power:.1f}."
            yield AuditCheck("memory", True, detail)
    except Exception as error:
        yield AuditCheck("memory", True, f"A part does not take 4,096 tokens: {first_line(error)}")


def _decoding(config: ModelConfig, cross: bool) -> Iterator[AuditCheck]:
    found = keeping.find(config, cross, afresh=True)
    for place, kept, how in found.misses:
        if kept is OwnState:
            yield AuditCheck(
                "decoding",
                False,
                f"{place.describe(config)}: its own step is not its mix: {how}. The state may be "
                "updated in another order, or hold an array whose first axis is not the rows.",
            )
    if not found.decodes:
        yield AuditCheck("decoding", False, found.describe_last(config))
    why = {(miss.place.sublayer, miss.place.part): miss.how for miss in found.misses}
    for (name, part), kept in found.keeps.items():
        if kept is Inputs:
            reason = f"without that, {why[name, part]}" if (name, part) in why else "it has no step"
            yield AuditCheck(
                "decoding",
                True,
                f"As {name}, {part.__name__} is computed again from its stored inputs for each token, "
                f"which is right and slow: {reason}.",
            )
