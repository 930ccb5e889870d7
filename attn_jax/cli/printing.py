"""Results as text."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from attn_jax.pipelines import Guess, Prediction

if TYPE_CHECKING:
    from attn_jax.runner import Plan, Trial


def scores(values: Mapping[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        digits = 2 if name.endswith(("bleu", "chrf", "perplexity")) else 4
        return f"{value:.{digits}f}" if isinstance(value, float) else str(value)

    return _aligned({name: shown(name, value) for name, value in values.items()})


def prediction(result: Prediction | None, as_json: bool) -> str:
    if as_json:
        return json.dumps(result and result._asdict(), ensure_ascii=False)
    return f"{result.label}\t{result.probability:.4f}" if result else ""


def guesses(results: Sequence[Guess], as_json: bool) -> str:
    if as_json:
        return json.dumps([guess._asdict() for guess in results], ensure_ascii=False)
    return "\t".join(f"{guess.token} {guess.probability:.4f}" for guess in results)


def plan(plan: "Plan") -> str:
    def gib(size: int | None) -> str:
        return "unknown" if size is None else f"{size / 2**30:.2f} GiB"

    mesh = ", ".join(f"{axis} {size}" for axis, size in plan.mesh.items())
    collectives = ", ".join(f"{count} {name}" for name, count in plan.collectives.items())
    bound = plan.seconds_per_step
    verdict = (
        f"no; it does with {plan.suggestion}"
        if plan.suggestion
        else ("no; take more or larger chips, a smaller model, or a shorter data.row_length")
    )
    return _aligned(
        {
            "devices": f"{plan.devices} × {plan.device} ({mesh})",
            "parameters": f"{plan.parameters:,}",
            "memory a device": f"{gib(plan.bytes_per_device)} of {gib(plan.capacity)}",
            "FLOPs a step": f"{plan.flops_per_step:.3g}",
            "collectives": collectives or ("none" if plan.fits else "unknown"),
            "attention": ", ".join(plan.attention),
            "step time": f"at least {1000 * bound:.1f} ms" if bound else "unknown for this device",
            "fits": "yes" if plan.fits else verdict,
        }
    )


def trials(results: Sequence["Trial"]) -> str:
    from tabulate import tabulate

    rows = [(t.variant, t.seed, f"{t.parameters:,}", t.state, t.folder) for t in results]
    header = ("variant", "seed", "parameters", "state", "folder")
    align = ("left", "right", "right") if rows else None
    return tabulate(rows, header, disable_numparse=True, colalign=align)


def _aligned(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows.items())
