"""A table of runs, as text, Markdown, CSV, LaTeX or a page with learning curves."""

import csv
import dataclasses
import html
import io
import math
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Literal

from tabulate import tabulate

from attn_jax.errors import UserError, suggestion
from attn_jax.storage import PathLike, as_path, write_whole
from attn_jax.viz import report_page, scales
from attn_jax.viz.rows import MEASURES, Difference, Row, one_line, title_of

Format = Literal["text", "markdown", "csv", "latex", "html"]
_SUFFIXES: dict[str, Format] = {
    ".txt": "text",
    ".md": "markdown",
    ".csv": "csv",
    ".tex": "latex",
    ".html": "html",
}
_COSTS = {"flops_per_token": "FLOPs/token", "state_bytes": "state bytes"}
_BUDGETS, _ABOUT_IT = ("tokens", "FLOPs", "seconds"), ("low", "high", "could_miss")
_ENTITIES = {"&": "&amp;", "<": "&lt;"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What `report` returns. It prints as text, and shows as a table in a notebook."""

    rows: Sequence[Row]
    baseline: str
    signatures: Sequence[str]
    """sacreBLEU's."""
    measure: str = ""
    """That which the verdicts are on."""
    budget_unit: str = "tokens"
    """What the rows are meant to have been given equally: `tokens`, `FLOPs` or `seconds`."""

    def __str__(self) -> str:
        return self.render("text")

    def _repr_html_(self) -> str:
        notes = (f"<p>{html.escape(note)}</p>" for note in self.notes())
        # A notebook would typeset what stands between two dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{self.table("html")}{"".join(notes)}</div>'
        )

    def render(self, format: Format) -> str:
        """The table and its notes. CSV has the full precision, and no notes."""
        notes = self.notes()
        match format:
            case "text":
                return "\n".join([self.table("simple"), "", *notes]).rstrip() + "\n"
            case "markdown":
                return "\n\n".join([self.table("pipe"), *map(_for_markdown, notes)]) + "\n"
            case "latex":
                table = self.table("latex_booktabs").replace("±", r"$\pm$")
                # After `\\`, LaTeX would read a row's first [ or * as an option.
                table = re.sub(r"(?m)^ (?=[\[*])", " {}", table)
                return "\n".join([*(f"% {note}" for note in notes), table, ""])
            case "csv":
                return self._csv()
            case "html":
                return report_page.render(self)
        raise UserError(f"Unknown format {format!r}. {suggestion(format, _SUFFIXES.values())}")

    def save(self, path: PathLike, *, format: Format | None = None) -> None:
        """In the format that the name ends in: .txt, .md, .csv, .tex or .html."""
        file = as_path(path)
        write_whole(file, self.render(format or format_of(path)).encode())

    def _measures(self) -> list[str]:
        names = list(dict.fromkeys(name for row in self.rows for name in row.values))
        order = list(MEASURES)[:-1]

        def place(name: str) -> tuple[bool, str, int]:
            task, _, measure = name.rpartition("/")
            rank = order.index(measure) if measure in order else len(order)
            return name == "tokens_per_second", task, rank

        return sorted(names, key=place)

    def _is_repeated(self, name: str) -> bool:
        """Whether it is a loss whose perplexity is there too."""
        twin = name.removesuffix("loss") + "perplexity"
        rows = [row for row in self.rows if name in row.values]
        is_judged = name == self.measure and any(row.difference for row in self.rows)
        return (
            name.rpartition("/")[2] == "loss"
            and not is_judged
            and all(twin in row.values for row in rows)
        )

    def _costs(self) -> list[str]:
        return [name for name in _COSTS if any(getattr(row, name) for row in self.rows)]

    def _published(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.published))

    def table(self, style: str) -> str:
        """Alone, in one of tabulate's formats."""
        escape = _for_markdown if style == "pipe" else str
        columns = {"variant": [escape(one_line(row.label)) for row in self.rows]}
        columns |= self._verdict_columns(escape)
        columns["runs"] = [
            f"{r.runs}"
            + f" of {r.planned}" * (r.runs < r.planned)
            + f", {r.failed} failed" * bool(r.failed)
            for r in self.rows
        ]
        for key in dict.fromkeys(key for row in self.rows for key in row.tuned):
            columns[escape(key.rpartition(".")[2])] = [
                escape(one_line(str(row.tuned.get(key, "")))) + " (edge)" * (key in row.at_edge)
                for row in self.rows
            ]
        columns["parameters"] = [
            _number(row.parameters, 0) + _mark(row, "parameters") for row in self.rows
        ]
        if len(self.rows) > 1 and any(self.budget_unit in row.budget for row in self.rows):
            unit = self.budget_unit
            columns[unit] = [
                (scales.label(row.budget[unit]) if unit in row.budget else "") + _mark(row, unit)
                for row in self.rows
            ]
        for name in self._costs():
            columns[_COSTS[name]] = [_number(getattr(row, name), 0) for row in self.rows]
        for name in self._measures():
            is_detail = name.rpartition("/")[2].startswith(
                ("precision_", "recall_")
            )  # CSV has those
            if self._is_repeated(name) or (is_detail and name != self.measure):
                continue
            task, slash, measure = name.rpartition("/")
            title, digits = MEASURES.get(
                measure, (measure, 2 if measure[:5] in ("bleu_", "chrf_") else 4)
            )
            columns[escape(one_line(task + slash + title))] = [
                " ± ".join(_number(x, digits) for x in _mean_and_spread(row, name) if x is not None)
                for row in self.rows
            ]
            if name == "bleu" and any(row.p_value is not None for row in self.rows):
                columns["bootstrap p"] = [_number(row.p_value, 3) for row in self.rows]
        for name in self._published():
            title = f"published {MEASURES.get(name, (name,))[0]}"
            figures = [row.published.get(name) for row in self.rows]
            digits = max(len(f"{x:.10g}".partition(".")[2]) for x in figures if x is not None)
            columns[escape(one_line(title))] = [_number(x, digits) for x in figures]
        align = ["left"] + ["right"] * (len(columns) - 1)
        return str(tabulate(columns, "keys", tablefmt=style, disable_numparse=True, colalign=align))

    def _verdict_columns(self, escape: Callable[[str], str]) -> dict[str, list[str]]:
        found = [row.difference or Difference(verdict="unclear") for row in self.rows]
        columns: dict[str, list[str]] = {
            "verdict": [row.verdict or "" for row in self.rows],
            escape(one_line(f"{title_of(self.measure)} diff.")): [d.spelled(d.mean) for d in found],
            "95% interval": [d.interval for d in found],
            "could miss": [
                (d.spelled(d.could_miss, "") or "any")
                if row.verdict == "unclear" and not d.obstacle
                else ""
                for row, d in zip(self.rows, found, strict=True)
            ],
        }
        return {title: cells for title, cells in columns.items() if any(cells)}

    def notes(self) -> list[str]:
        """The lines under the table."""
        notes = [f"{row.name}: {' '.join(row.caveats)}" for row in self.rows if row.caveats]
        if differences := [row.difference for row in self.rows if row.difference]:
            notes.append(self._method(differences))
        notes += self._samples()
        if any(len(values) > 1 for row in self.rows for values in row.values.values()):
            notes.append("Mean and standard deviation over seeds.")
        if self._costs() and (lengths := sorted({row.length for row in self.rows if row.length})):
            tokens = " or ".join(f"{length:,}" for length in lengths)
            own = ", as each was trained" * (len(lengths) > 1)
            notes.append(
                f"FLOPs of training, and the state of decoding, are for {tokens} tokens{own}."
            )
        speeds = [row for row in self.rows if row.runs and "tokens_per_second" in row.values]
        if len(speeds) > 1 and not all(row.is_timed for row in speeds):
            notes.append("tokens/s is from each run's own log, so it does not compare the rows.")
        if any(row.p_value is not None for row in self.rows):
            notes.append(
                f"bootstrap p: sacreBLEU's paired bootstrap against {self.baseline}, which says "
                "whether these single models differ on such sentences."
            )
        notes += [f"{'ROUGE' if 'rouge' in each else 'BLEU'}: {each}" for each in self.signatures]
        return list(map(one_line, notes))

    def _method(self, differences: Sequence[Difference]) -> str:
        against = self.baseline
        if any(each.against != against for each in differences):
            group = next(row.group for row in self.rows if row.name == against)
            against = f"{group} at the same point of the grid"
        text = f"Verdicts are on {title_of(self.measure)}, against {against}"
        if not any(each.interval for each in differences):
            return text + ", and need two seeds or more" * any(r.runs == 1 for r in self.rows) + "."
        rows = f" that allows for {len(differences)} rows" * (len(differences) > 1)
        return f"{text}, by a t-test over seeds{rows}."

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
        bootstrap = ["bootstrap_p"] * any(row.p_value is not None for row in self.rows)
        header += [*bootstrap, *(f"published_{name}" for name in published)]
        tasks = sorted({sample.task for row in self.rows for sample in row.scored_on})
        about = [(task, field) for task in tasks for field in ("split", "sentences")]
        header += [f"{task}/{field}" if task else field for task, field in about]
        tuned = list(dict.fromkeys(key for row in self.rows for key in row.tuned))
        header += [*self._costs(), *(f"trained_{unit.lower()}" for unit in _BUDGETS), *tuned]
        header += ["failed", "verdict", "measure", "against", "difference", *_ABOUT_IT, "caveats"]
        writer.writerow(map(_for_spreadsheets, header))
        for row in self.rows:
            cells: list[object] = [_for_spreadsheets(row.label), row.runs, row.parameters]
            cells += [value for name in measures for value in _mean_and_spread(row, name)]
            cells += [*[row.p_value] * len(bootstrap), *map(row.published.get, published)]
            for task, field in about:
                own = {getattr(sample, field) for sample in row.scored_on if sample.task == task}
                cells.append(_for_spreadsheets(" ".join(sorted(map(str, own - {None})))))
            cells += [
                *(getattr(row, name) for name in self._costs()),
                *map(row.budget.get, _BUDGETS),
            ]
            cells += [_for_spreadsheets(str(row.tuned.get(key, ""))) for key in tuned]
            found = row.difference or Difference(verdict="unclear")
            cells += [
                row.failed,
                row.verdict,
                *map(_for_spreadsheets, (self.measure, found.against)),
            ]
            cells += [getattr(found, name) for name in ("mean", *_ABOUT_IT)]
            writer.writerow([*cells, " ".join(row.caveats)])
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


def _mark(row: Row, what: str) -> str:
    return f" ({row.unequal[what] - 1:+.0%})" if what in row.unequal else ""


def _number(value: float | None, digits: int) -> str:
    if value is None:
        return ""
    # The perplexity of a run that diverged has up to 35 digits.
    return f"{value:.2e}" if digits and abs(value) >= 1e5 else f"{value:,.{digits}f}"


def _for_markdown(text: str) -> str:
    """An underscore inside a word is safe. Entities stand where not every dialect takes a backslash."""
    text = re.sub(r"[\\|*`\[]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"[&<$~^]", lambda mark: _ENTITIES.get(mark[0], f"&#{ord(mark[0])};"), text)


def _for_spreadsheets(text: str) -> str:
    """They run a cell that starts like a formula, unless an apostrophe comes first."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
