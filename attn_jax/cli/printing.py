"""Results as text."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from attn_jax.inference.translating import LINE_BREAKS
from attn_jax.pipelines import Answer, Entity, Guess, Labels, Prediction
from attn_jax.viz import Confusion, LengthScores

if TYPE_CHECKING:
    from attn_jax.runner import Checkup, Trial


def scores(values: Mapping[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        digits = 2 if re.search("bleu|chrf|rouge|perplexity", name) else 4
        return f"{value:.{digits}f}" if isinstance(value, float) else str(value)

    tables = {name: value for name, value in values.items() if isinstance(value, Confusion)}
    lines = aligned(
        {name: shown(name, value) for name, value in values.items() if name not in tables}
    )
    return "\n\n".join([lines, *map(str, tables.values())])


def by_length(found: LengthScores, by_position: bool, as_json: bool) -> str:
    if not as_json:
        return str(found) + f"\n\n{found.bars()}" * by_position
    values = {"loss": found.loss, "perplexity": found.perplexity, "tokens": found.tokens}
    return json.dumps(values | ({"by_position": found.by_position.tolist()} if by_position else {}))


def prediction(result: Prediction | Labels | None, as_json: bool) -> str:
    if as_json:
        return json.dumps(result and result._asdict(), ensure_ascii=False)
    labels = (
        [] if result is None else result.labels if isinstance(result, Labels) else [result.label]
    )
    return "\t".join(f"{label}\t{result.probabilities[label]:.4f}" for label in labels if result)


def entities(results: Sequence[Entity], as_json: bool) -> str:
    if as_json:
        return result(results, as_json)
    return "\t".join(f"{each.label}: {_on_one_line(each.text)}" for each in results)


def answer(found: Answer | None, as_json: bool) -> str:
    if as_json or found is None:
        return result(found, as_json)
    return f"{_on_one_line(found.text)}\t{found.probability:.4f}"


def generated(text: str, as_json: bool) -> str:
    return json.dumps(text) if as_json else text.translate(LINE_BREAKS)


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def result(value: Any, as_json: bool) -> str:
    """Whatever a task predicts, on one line."""
    if not as_json and (value is None or (isinstance(value, str) and len(value.splitlines()) <= 1)):
        return (value or "").rstrip("\r\n")
    named = isinstance(value, list) and all(isinstance(item, Entity) for item in value)
    fields = value._asdict() if hasattr(value, "_asdict") else value
    return json.dumps(
        [item._asdict() for item in value] if named else fields, ensure_ascii=False, default=_plain
    )


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def guesses(results: Sequence[Guess], as_json: bool) -> str:
    if as_json:
        return json.dumps([guess._asdict() for guess in results], ensure_ascii=False)
    return "\t".join(f"{guess.token} {guess.probability:.4f}" for guess in results)


def checkup(result: "Checkup") -> str:
    verdicts = {
        f"{'ok  ' if check.passed else 'FAIL'}  {check.name}": check.detail
        for check in result.checks
    }
    failed = sum(not check.passed for check in result.checks)
    summary = f"{failed} of {len(verdicts)} checks failed." if failed else "All checks passed."
    return "\n\n".join([aligned(result.environment), aligned(verdicts), summary])


def trials(results: Sequence["Trial"]) -> str:
    from tabulate import tabulate

    rows = [(t.variant, t.seed, f"{t.parameters:,}", t.state, t.folder) for t in results]
    header = ("variant", "seed", "parameters", "state", "folder")
    align = ("left", "right", "right") if rows else None
    return tabulate(rows, header, disable_numparse=True, colalign=align)


def aligned(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows.items())
