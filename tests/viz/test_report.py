import csv
import dataclasses
import io
import math
import shutil
import xml.etree.ElementTree as ET

import markdown
import pytest

import attn_jax as aj
from attn_jax.runner import Difference, Report, Row
from tests.helpers import tiny

NAMES = [
    "base",
    "=1+1",
    "a|b *c* <i>",
    "[50%] d_k & $",
    "R&amp;D &copy; ~~old~~",
    "__init__ a^b^ \\",
]
LOG = [{"step": n, "loss": 9 / n, "target_tokens": 100 * n} for n in range(1, 9)]


@pytest.fixture
def table():
    rest = {"runs": 2, "planned": 2, "parameters": 1000, "published": {}, "curves": [LOG]}
    rows = [Row(name=name, values={"bleu": [20.0, 22.0]}, **rest) for name in NAMES]
    return Report(rows=rows, baseline="base", signatures=["case:mixed|tok:13a"])


def test_names_stay_text_in_markdown_and_on_the_page(table):
    for page in (
        markdown.markdown(table.render("markdown"), extensions=["tables"]),
        table.render("html"),
    ):
        element = ET.fromstring(page[page.index("<table") : page.index("</table>") + 8])
        cells = [[cell.text.strip() for cell in row] for row in element.find("tbody")]
        assert [row[0] for row in cells] == NAMES
        assert cells[0][3] == "21.00 ± 1.41"


def test_a_formula_stays_text_in_csv(table):
    rows = list(csv.reader(io.StringIO(table.render("csv"))))
    assert [row[0] for row in rows[1:]] == ["base", "'=1+1", *NAMES[2:]]


def test_latex_is_escaped_and_ascii(table):
    text = table.render("latex")
    assert r"{}[50\%] d\_k \& \$" in text
    assert r"21.00 $\pm$ 1.41" in text
    assert text.isascii()


def row(name, *logs, **fields):
    rest = {
        "runs": 1,
        "planned": 1,
        "parameters": 1,
        "published": {},
        "values": {},
    }
    return Row(name=name, curves=logs, **rest | fields)


def log(loss, steps=100):
    return [
        {"step": n, "loss": loss(n), "target_tokens": 1000 * n, "seconds": n / 2}
        for n in range(1, steps + 1)
    ]


def falling(step):
    return 2 + 6 / step**0.5


def page_of(*rows):
    found = Difference(verdict="worse", against=rows[0].name, mean=0.5, low=0.25, high=0.75)
    judged = [rows[0], *(dataclasses.replace(row, difference=found) for row in rows[1:])]
    return Report(rows=judged, baseline=rows[0].name, signatures=[], measure="loss").render("html")


def figures(*rows):
    page = page_of(*rows)
    parts = (part.partition("</figure>")[0] for part in page.split("<figure>")[1:])
    found = [ET.fromstring(f"<figure>{part}</figure>") for part in parts]
    return {figure.find("figcaption").text: figure for figure in found}


def heights(figure, style="loss"):
    """From the top of the picture, so a point below 0 is cut off."""
    lines = figure.find("svg").findall(f".//g[@class='{style}']/polyline")
    return [float(point.split(",")[1]) for line in lines for point in line.get("points").split()]


def ticks(figure, axis):
    return [text.text for text in figure.find("svg").findall(f".//text[@class='{axis}']")]


def said(figure):
    return "".join(figure.itertext())


def test_markdown_escapes_headings_and_notes_and_keeps_notes_apart(table):
    name = "*a*|~~b~~&lt;"
    rows = [row(name, values={name: [1.0]}, p_value=0.5, published={name: 1.0})]
    text = dataclasses.replace(table, rows=rows, baseline=name).render("markdown")
    assert "~" not in text  # which this parser would not strike out, and GitHub's would
    page = ET.fromstring(f"<p>{markdown.markdown(text, extensions=['tables'])}</p>")
    assert [cell.text for cell in page.iter("th")][3:] == [name, f"published {name}"]
    test, signature = (note.text for note in page.findall("p"))
    assert f"against {name}," in test
    assert signature == "BLEU: case:mixed|tok:13a"


@pytest.mark.parametrize(
    "loss",
    [
        lambda step: 30.0,
        lambda step: 2.0**step,
        lambda step: falling(step) if step < 95 else 500.0,
        lambda step: 90.0 if step == 5 else falling(step),
    ],
    ids=["high", "exploding", "late", "early spike"],
)
@pytest.mark.parametrize("others", [1, 8])
def test_a_high_loss_is_shown_and_flattens_no_other_curve(loss, others):
    good = [row(f"good {n}", log(falling)) for n in range(others)]
    found = figures(*good, row("bad", log(loss)))
    assert min(heights(found["bad"])) >= 0
    assert "scale of its own" in said(found["bad"])
    assert heights(found["good 0"]) == heights(figures(*good)["good 0"])


def test_a_slightly_worse_variant_fits_on_the_shared_scale():
    found = figures(
        *(row(f"good {n}", log(falling)) for n in range(9)),
        row("worse", log(lambda step: 1 + falling(step))),
    )
    assert min(heights(found["worse"])[15:]) >= 0
    assert ticks(found["worse"], "y") == ticks(found["good 0"], "y")


def test_a_baseline_off_the_scale_and_a_run_that_stopped_are_named():
    found = figures(
        row("base", log(lambda _: 99.0)), row("good", log(falling)), row("none", runs=0)
    )
    assert "baseline leaves" in said(found["good"])
    assert "No step is logged.1 run is unfinished" in said(found["none"])


def test_one_spike_in_a_long_log_is_drawn():
    (figure,) = figures(row("a", log(lambda step: 9.0 if step == 7001 else 3.0, 10_000))).values()
    assert len(set(heights(figure))) == 2
    assert len(heights(figure)) < 400


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_numbers_that_are_not_finite_are_reported(value):
    lines = log(falling)
    lines[49]["val_loss"] = value
    broken = row("a", lines, values={"perplexity": [value, 3.0], "bleu": [math.exp(80)]})
    assert "NaN or infinite at step 50" in said(figures(broken)["a"])
    cells = str(Report(rows=[broken], baseline="a", signatures=[])).splitlines()[2].split()
    assert cells[3:] == [str(value), "5.54e+34"]


@pytest.mark.parametrize(
    "loss", [falling, lambda _: 0.0, lambda step: -step, lambda step: 1e-5 / step]
)
@pytest.mark.parametrize("steps", [1, 7, 130, 2600])
def test_both_axes_have_a_name_and_several_distinct_labels(loss, steps):
    (figure,) = figures(row("a", log(loss, steps))).values()
    for labels in (ticks(figure, "x"), ticks(figure, "y")):
        assert 4 <= len(set(labels)) == len(labels) <= 8
    assert {"loss", "target tokens"} <= {text.text for text in figure.iter("text")}


@pytest.mark.parametrize("width", [400, 1400])
def test_only_the_table_scrolls_sideways(show, width):
    values = {f"task/measure_{n}": [1.0] for n in range(20)}
    page = show(page_of(*(row(name * 20, LOG, values=values) for name in NAMES)), width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.className") == "table"


def test_the_page_opens_with_verdicts_and_its_curves_answer_the_pointer(show):
    name = '</script><img src=x onerror=alert(1)> "a"'
    seeds = [log(lambda step, n=n: falling(step) + n) for n in (0, 1)]
    costs = {"flops_per_step": 10**9}
    page = show(page_of(row("base", log(falling), **costs), row(name, *seeds, **costs)), 400)
    assert page.inner_text(".differences .name") == f"{name}: worse"
    zero, interval = (page.locator(f".bar .{part}").bounding_box() for part in ("zero", "interval"))
    assert zero["x"] < interval["x"] < interval["x"] + interval["width"] < 400
    assert interval["y"] < page.locator(".table").bounding_box()["y"]

    for axis, end in (("tokens", "100k"), ("FLOPs", "100B"), ("seconds", "50")):
        page.check(f"[value={axis}]")
        dot = page.locator(".chart:visible .loss polyline").last
        dot.scroll_into_view_if_needed()
        box = dot.bounding_box()
        page.mouse.move(box["x"] + box["width"] + 2, box["y"] + box["height"] - 2)
        assert page.inner_text("#pointed") == f"{name}, training loss: 3.1 (2.6 to 3.6) at {end}"
        assert page.locator(".chart:visible polygon").count() == 1
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_grid_draws_the_measure_against_its_key_and_against_the_state():
    rows = [
        row(
            f"{name} {width}",
            values={"loss": [loss / width, 2 * loss / width]},
            group=name,
            point={"model.d_model": width},
            state_bytes=loss * width,
        )
        for name, loss in (("a", 16), ("b", 32))
        for width in (16, 64)
    ]
    found = figures(*rows)
    assert ticks(found["loss by model.d_model"], "x") == ["16", "64"]
    curves = found["loss by bytes of decoding state"].findall(".//g")
    assert curves[1].get("data-name") == "b"
    assert curves[1].get("data-values") == "3 (2 to 4) at 512|0.75 (0.5 to 1) at 2048"


@pytest.mark.long
def test_every_format_says_what_was_scored_and_none_where_it_lies(corpus, tmp_path):
    first = aj.train(
        tiny(f"data.path={corpus}", "decode.max_length=4"), tmp_path / "a" / "run"
    ).folder
    report = aj.runner.report(first)
    for text in (*map(report.render, ("text", "markdown", "latex", "html")), report._repr_html_()):
        assert "Scored on the val split (11 sentences)." in text
    (line,) = csv.DictReader(io.StringIO(aj.runner.report(first, split="train").render("csv")))
    assert (line["split"], line["sentences"]) == ("train", "300")

    second = shutil.copytree(first, tmp_path / "b" / "run")
    report = aj.runner.report(first, second, baseline=str(second))
    assert ([row.name for row in report.rows], report.baseline) == (["run", "b/run"], "b/run")
    assert str(tmp_path) not in report.render("html")


@pytest.mark.long
def test_a_multi_task_run_has_curves_and_a_sample_for_each_task(multi_task_run):
    with pytest.raises(aj.UserError, match="--tokenize needs one task"):
        aj.runner.report(multi_task_run, tokenize="none")
    report = aj.runner.report(multi_task_run)
    found = figures(*report.rows)
    for task in ("clauses", "german", "words"):
        figure, last = found[f"multi-task-run, task {task}"], report.rows[0].curves[0][-1]
        assert (len(heights(figure)), len(heights(figure, "val_loss"))) == (8, 2)
        assert f"validation {last[f'{task}/val_loss']:.4g}" in said(figure)
    assert (
        f"training {last['words/masked_lm_loss'] + last['words/next_sentence_loss']:.4g}"
        in said(figure)
    )
    for part in (
        "(60 sentences) for clauses",
        "(11 sentences) for german",
        "german/BLEU",
        "tok:13a",
    ):
        assert part in str(report)
