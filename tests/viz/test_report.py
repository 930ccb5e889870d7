import csv
import io
import xml.etree.ElementTree as ET

import markdown
import pytest

from attn_jax.viz.report import Report, Row

NAMES = ["base", "=1+1", "a|b *c* <i>", "[50%] d_k & $"]
LOG = [{"step": n, "loss": 9 / n, "target_tokens": 100 * n} for n in range(1, 9)]


@pytest.fixture
def table():
    rest = {"runs": 2, "planned": 2, "parameters": 1000, "published": {}, "curves": [LOG]}
    rows = [Row(name=name, values={"bleu": [20.0, 22.0]}, p_value=0.5, **rest) for name in NAMES]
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
