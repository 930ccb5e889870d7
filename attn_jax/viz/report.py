"""A table of runs, as text, Markdown, CSV, LaTeX or a page with learning curves."""

import csv
import dataclasses
import html
import io
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from tabulate import tabulate

from attn_jax.errors import UserError, suggestion
from attn_jax.metrics_file import Line
from attn_jax.storage import PathLike, as_path, write_whole
from attn_jax.viz import report_page
from attn_jax.viz.loss_panels import Variant

Format = Literal["text", "markdown", "csv", "latex", "html"]
_SUFFIXES: dict[str, Format] = {
    ".txt": "text",
    ".md": "markdown",
    ".csv": "csv",
    ".tex": "latex",
    ".html": "html",
}
# In the order of the columns, with the digits after the point. Other measures come before the last.
_MEASURES = {
    "perplexity": ("perplexity", 2),
    "bleu": ("BLEU", 2),
    "chrf": ("chrF", 2),
    "rouge1": ("ROUGE-1", 2),
    "rouge2": ("ROUGE-2", 2),
    "rougeL": ("ROUGE-L", 2),
    "tokens_per_second": ("tokens/s", 0),
}
_COSTS = {"flops_per_token": "FLOPs/token", "state_bytes": "state bytes"}
_ENTITIES = {"&": "&amp;", "<": "&lt;"}


class Sample(NamedTuple):
    """What a task was scored on."""

    task: str
    """Empty, unless the run has named tasks."""
    split: str
    sentences: int | None
    """None if the task does not count them."""

    def __str__(self) -> str:
        count = (
            f" ({self.sentences:,} sentence{'s' * (self.sentences != 1)})" if self.sentences else ""
        )
        return f"the {self.split} split{count}" + f" for {self.task}" * bool(self.task)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """The runs of one config."""

    name: str
    runs: int
    """How many are finished and scored."""
    planned: int
    parameters: int | None
    values: Mapping[str, Sequence[float]]
    """Each measure, such as `bleu`, with a value for each run."""
    p_value: float | None
    """Of the difference in BLEU from the baseline."""
    published: Mapping[str, float]
    curves: Sequence[Sequence[Line]] = dataclasses.field(repr=False)
    """Each run's `metrics.jsonl`."""
    scored_on: Sequence[Sample] = ()
    """The `task`, the `split` and the number of `sentences` that the values are of."""
    flops_per_token: int | None = None
    """Of a causal model's matrix products, forward and backward, in a text of the report's `length`."""
    state_bytes: int | None = None
    """What a causal model keeps while it decodes a text of that length."""
    allowed_to_fail: Sequence[str] = ()
    """The checks of the audit that `model.allow_failing` let through."""

    @property
    def label(self) -> str:
        """Its name in a table."""
        failed = ", ".join(self.allowed_to_fail)
        return self.name + f" (may fail the audit: {failed})" * bool(failed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What `report` returns. It prints as text, and shows as a table in a notebook."""

    rows: Sequence[Row]
    baseline: str
    signatures: Sequence[str]
    """sacreBLEU's."""
    length: int = 0
    """The baseline's `data.row_length`, for which the rows' FLOPs and states are counted."""

    def __str__(self) -> str:
        return self.render("text")

    def _repr_html_(self) -> str:
        notes = (f"<p>{html.escape(note)}</p>" for note in self._notes())
        # A notebook would typeset what stands between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self._table("html")}{"".join(notes)}</div>'

    def render(self, format: Format) -> str:
        """The table and its notes. CSV has the full precision, and no notes."""
        notes = self._notes()
        match format:
            case "text":
                return "\n".join([self._table("simple"), "", *notes]).rstrip() + "\n"
            case "markdown":
                return "\n\n".join([self._table("pipe"), *map(_for_markdown, notes)]) + "\n"
            case "latex":
                table = self._table("latex_booktabs").replace("±", r"$\pm$")
                # After `\\`, LaTeX would read a row's first [ or * as an option.
                table = re.sub(r"(?m)^ (?=[\[*])", " {}", table)
                return "\n".join([*(f"% {note}" for note in notes), table, ""])
            case "csv":
                return self._csv()
            case "html":
                variants = [
                    Variant(
                        _one_line(r.label), r.curves, r.planned - r.runs, r.name == self.baseline
                    )
                    for r in self.rows
                ]
                return report_page.render(self._table("html"), notes, variants)
        raise UserError(f"Unknown format {format!r}. {suggestion(format, _SUFFIXES.values())}")

    def save(self, path: PathLike, *, format: Format | None = None) -> None:
        """In the format that the name ends in: .txt, .md, .csv, .tex or .html."""
        file = as_path(path)
        write_whole(file, self.render(format or format_of(path)).encode())

    def _measures(self) -> list[str]:
        names = list(dict.fromkeys(name for row in self.rows for name in row.values))
        order = list(_MEASURES)[:-1]

        def place(name: str) -> tuple[bool, str, int]:
            task, _, measure = name.rpartition("/")
            rank = order.index(measure) if measure in order else len(order)
            return name == "tokens_per_second", task, rank

        return sorted(names, key=place)

    def _is_repeated(self, name: str) -> bool:
        """Whether it is a loss whose perplexity is there too."""
        twin = name.removesuffix("loss") + "perplexity"
        rows = [row for row in self.rows if name in row.values]
        return name.rpartition("/")[2] == "loss" and all(twin in row.values for row in rows)

    def _costs(self) -> list[str]:
        return [name for name in _COSTS if any(getattr(row, name) for row in self.rows)]

    def _published(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.published))

    def _table(self, style: str) -> str:
        escape = _for_markdown if style == "pipe" else str
        columns = {
            "variant": [escape(_one_line(row.label)) for row in self.rows],
            "runs": [f"{r.runs}" + f" of {r.planned}" * (r.runs < r.planned) for r in self.rows],
            "parameters": [_number(row.parameters, 0) for row in self.rows],
        }
        for name in self._costs():
            columns[_COSTS[name]] = [_number(getattr(row, name), 0) for row in self.rows]
        for name in self._measures():
            if self._is_repeated(name):
                continue
            task, slash, measure = name.rpartition("/")
            title, digits = _MEASURES.get(
                measure, (measure, 2 if measure[:5] in ("bleu_", "chrf_") else 4)
            )
            columns[escape(_one_line(task + slash + title))] = [
                " ± ".join(_number(x, digits) for x in _mean_and_spread(row, name) if x is not None)
                for row in self.rows
            ]
            if name == "bleu" and any(row.p_value is not None for row in self.rows):
                columns["p"] = [_number(row.p_value, 3) for row in self.rows]
        for name in self._published():
            title = f"published {_MEASURES.get(name, (name,))[0]}"
            figures = [row.published.get(name) for row in self.rows]
            digits = max(len(f"{x:.10g}".partition(".")[2]) for x in figures if x is not None)
            columns[escape(_one_line(title))] = [_number(x, digits) for x in figures]
        align = ["left"] + ["right"] * (len(columns) - 1)
        return str(tabulate(columns, "keys", tablefmt=style, disable_numparse=True, colalign=align))

    def _notes(self) -> list[str]:
        notes = self._samples()
        if any(len(values) > 1 for row in self.rows for values in row.values.values()):
            notes.append("Mean and standard deviation over seeds.")
        if self._costs():
            notes.append(
                f"FLOPs of training, and the state of decoding, are for {self.length:,} tokens."
            )
        if any(row.p_value is not None for row in self.rows):
            notes.append(
                f"p: paired bootstrap of BLEU against {self.baseline}, on one run of each. "
                "It covers the choice of sentences, not of seeds."
            )
        notes += [f"{'ROUGE' if 'rouge' in each else 'BLEU'}: {each}" for each in self.signatures]
        return list(map(_one_line, notes))

    def _samples(self) -> list[str]:
        """Rows are named only if they differ in what they were scored on."""
        names: dict[str, list[str]] = {}
        for row in self.rows:
            if row.scored_on:
                names.setdefault(", ".join(map(str, row.scored_on)), []).append(row.name)
        if len(names) == 1:
            return [f"Scored on {samples}." for samples in names]
        return [f"For {', '.join(rows)}: scored on {samples}." for samples, rows in names.items()]

    def _csv(self) -> str:
        measures = [
            name for name in self._measures() if name != "loss" or not self._is_repeated(name)
        ]
        published, text = self._published(), io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        header = ["variant", "runs", "parameters"]
        header += [name + end for name in measures for end in ("", "_sd")]
        header += ["p_value", *(f"published_{name}" for name in published)]
        tasks = sorted({sample.task for row in self.rows for sample in row.scored_on})
        about = [(task, field) for task in tasks for field in ("split", "sentences")]
        header += [f"{task}/{field}" if task else field for task, field in about]
        header += [f"{name}_at_{self.length}" for name in self._costs()]
        writer.writerow(map(_for_spreadsheets, header))
        for row in self.rows:
            cells: list[object] = [_for_spreadsheets(row.label), row.runs, row.parameters]
            cells += [value for name in measures for value in _mean_and_spread(row, name)]
            cells += [row.p_value, *map(row.published.get, published)]
            for task, field in about:
                found = {getattr(sample, field) for sample in row.scored_on if sample.task == task}
                cells.append(_for_spreadsheets(" ".join(sorted(map(str, found - {None})))))
            writer.writerow(cells + [getattr(row, name) for name in self._costs()])
        return text.getvalue()


def format_of(path: PathLike) -> Format:
    if (suffix := as_path(path).suffix.lower()) not in _SUFFIXES:
        raise UserError(
            f"{path}: end the name in one of {', '.join(_SUFFIXES)}, or give the format."
        )
    return _SUFFIXES[suffix]


def _mean_and_spread(row: Row, name: str) -> tuple[float | None, float | None]:
    values = row.values.get(name, ())
    if not all(map(math.isfinite, values)):  # `statistics` raises on them
        return sum(values), None
    return (
        statistics.fmean(values) if values else None,
        statistics.stdev(values) if len(values) > 1 else None,
    )


def _number(value: float | None, digits: int) -> str:
    if value is None:
        return ""
    # The perplexity of a run that diverged has up to 35 digits.
    return f"{value:.2e}" if digits and abs(value) >= 1e7 else f"{value:,.{digits}f}"


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def _for_markdown(text: str) -> str:
    """An underscore inside a word is safe. Entities stand where not every dialect takes a backslash."""
    text = re.sub(r"[\\|*`\[]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"[&<$~^]", lambda mark: _ENTITIES.get(mark[0], f"&#{ord(mark[0])};"), text)


def _for_spreadsheets(text: str) -> str:
    """They run a cell that starts like a formula, unless an apostrophe comes first."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
