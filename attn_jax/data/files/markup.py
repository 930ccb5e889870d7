"""Tells a file of XML, SGML or HTML from a text that merely has angle brackets in it."""

import re
from collections.abc import Sequence

from attn_jax.errors import UserError

_TAGS = r"\s*(?:<[^<>]*>\s*)*"
_KINDS = {
    rf"{_TAGS}<(?:tmx|xliff)\s[^<>]*version=": (
        "a translation memory in XML. Export it as a table, or as one text file for each language"
    ),
    rf"{_TAGS}<(?:(?:src|ref|tst)set\s[^<>]*=|mteval>|seg\s+id=)": (
        "a test set in WMT's XML or SGML. Keep the text of each <seg>, one a line, in a file for "
        "each language. For WMT's own sets sacreBLEU does that: `sacrebleu -t wmt14 -l en-de "
        "--echo src > test.en`, and `--echo ref` for the reference"
    ),
    rf"{_TAGS}<!doctype\s+html[^<>]*>\s*(?:<|$)": (
        "a web page. If it was downloaded, fetch the raw file; or else save its text, one a line"
    ),
    r"\s*<\?xml\s+version=[^<>]*>\s*(?:<|$)": "XML. Save the texts in it, one a line, or as a table",
}


def refuse_markup(first_lines: Sequence[str], name: str) -> None:
    """Only how a file opens counts: tags and entities within a corpus are its text."""
    opening = "\n".join(line[:1000] for line in first_lines[:30])
    for pattern, what in _KINDS.items():
        if re.match(pattern, opening, re.IGNORECASE):
            raise UserError(f"{name} is {what}.")
