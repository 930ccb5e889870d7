"""What `compare` found, in a few sentences and on one page."""

import dataclasses
import html
import statistics
from collections.abc import Sequence

from etils import epath

from attn_jax.viz import report_page
from attn_jax.viz.report import Report
from attn_jax.viz.report_page import charts, differences
from attn_jax.viz.rows import Row, Verdict, finding, one_line


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `compare` returns. It prints as its sentences. Each report has the baseline's row first."""

    folder: epath.Path
    language: Report
    recall: Report
    length: Report | None
    """With a measure `loss at N` for each length; None if the models or the text cannot be longer."""
    lengths: Sequence[int]
    """The first is that of training."""
    audit: Sequence[str]
    """What the audit remarked on, or let through."""

    @property
    def verdict(self) -> Verdict:
        """As a language model."""
        return self.language.rows[1].verdict or "unclear"

    def __str__(self) -> str:
        return "\n".join(self.sentences())

    def sentences(self) -> list[str]:
        baseline, idea = self.language.rows
        found = [_sentence(topic, report, measure) for topic, report, measure in self._findings()]
        if self.length is None:
            found.append(
                "Longer texts were not tried: the positions or the text do not allow them."
            )
        found.append(_cost(idea, baseline, self.lengths[0]))
        found += [f"Audit: {remark}" for remark in self.audit]
        return list(map(one_line, found))

    def page(self) -> str:
        """As one HTML file."""
        baseline, idea = self.language.rows
        items = "".join(f"<li>{html.escape(text)}</li>" for text in self.sentences())
        sections = [f'<ul class="summary">{items}</ul>']
        for topic, report, _ in self._findings():
            sections.append(f"<h3>{topic}</h3>{differences.plot(report.rows, report.measure)}")
        if self.length:
            series = [
                charts.Series(
                    one_line(row.name),
                    [
                        charts.Band.of(n, row.values[f"loss at {n}"])
                        for n in self.lengths
                        if row.runs
                    ],
                )
                for row in self.length.rows
            ]
            sections.append(charts.figure(series, "length of context", "loss"))
        for title, report in (("The language models", self.language), ("Recall", self.recall)):
            sections += [
                f"<h2>{title}</h2>",
                report_page.table(report),
                report_page.curves(report, title),
            ]
        return report_page.page(one_line(f"{idea.name} against {baseline.name}"), *sections)

    def _findings(self) -> list[tuple[str, Report, str]]:
        found = [
            ("As a language model", self.language, "loss"),
            ("At recall", self.recall, "accuracy"),
        ]
        if self.length:
            topic = f"At {self.lengths[-1]:,} tokens, after training at {self.lengths[0]:,}"
            found.append((topic, self.length, "loss"))
        return found


def _sentence(topic: str, report: Report, measure: str) -> str:
    baseline, idea = report.rows
    assert idea.difference is not None
    how = "unclear against" if idea.verdict == "unclear" else f"{idea.verdict} than"
    means = [row.values.get(report.measure) for row in (idea, baseline)]
    scores = " against ".join(f"{statistics.fmean(each):.3f}" for each in means if each)
    parts = [
        f"{topic}, {idea.name} is {how} {baseline.name}"
        + f": {measure} {scores}" * all(means)
        + "."
    ]
    parts.append(finding(idea.difference, measure))
    parts += [c for c in idea.caveats if "parameters than" not in c]
    parts += [f"For {baseline.name}: {caveat}" for caveat in baseline.caveats]
    return " ".join(filter(None, parts))


def _cost(idea: Row, baseline: Row, length: int) -> str:
    ratios = {
        "parameters": (idea.parameters, baseline.parameters),
        "FLOPs a token": (idea.flops_per_token, baseline.flops_per_token),
        f"decoding state at {length:,} tokens": (idea.state_bytes, baseline.state_bytes),
    }
    if idea.is_timed and baseline.is_timed:
        ratios["training speed"] = tuple(
            row.values["tokens_per_second"][0] for row in (idea, baseline)
        )  # type: ignore[assignment]
    costs = ", ".join(
        f"{what} {own / other:.2f}" for what, (own, other) in ratios.items() if own and other
    )
    unfair = " The sizes differ by over 5%, which alone may explain a difference."
    return f"Its costs, with {baseline.name} as 1: {costs}." + unfair * (
        "parameters" in idea.unequal
    )
