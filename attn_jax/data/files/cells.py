"""What a cell holds, whichever format spelled it."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

Cell = str | list[Any]
"""A text, or a list as JSON holds it. A cell that is null, NaN or absent is the empty text."""

_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*|,\d\d?)?|\.\d+)(?:e[+-]\d{1,3})?", re.IGNORECASE)
# NumPy prints a list without commas, and within a record as array([...], dtype=object).
_NUMPY = re.compile(
    r"""(?P<value>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]++(?!\()|[\]}])"""
    r"(?P<gap>\s+(?=[^\s,:\]}]))?|[\w.]+\(|(?:,\s*dtype=[^)]*)?\)"
)


def as_cell(value: Any) -> Cell:
    if isinstance(value, str | list):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A record within a record gives columns such as `translation.de`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def as_number(text: str) -> Decimal | None:
    """The number that a cell spells, if any.

    >>> [as_number(text) for text in ("+1", "1.0", "−1", "one")]
    [Decimal('1'), Decimal('1.0'), Decimal('-1'), None]
    """
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-")
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def as_list(cell: Cell) -> list[Any] | None:
    """The list that a cell holds, or spells as JSON, Python or NumPy would. A record is a list of one.

    >>> as_list("['a' 'b']"), as_list("[1, 2]"), as_list("[sic]")
    (['a', 'b'], [1, 2], None)
    """
    if isinstance(cell, list):
        return cell
    if (cell := cell.strip())[:1] + cell[-1:] not in ("[]", "{}"):
        return None
    for parse in (json.loads, _parse_python):
        try:
            value = without_surrogates(parse(cell), cell)
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            continue
        items = value if isinstance(value, list) else [value]
        # NumPy leaves out the middle of a long list.
        return None if ... in items or isinstance(value, set | tuple) else items
    return None


def without_surrogates(value: Any, source: str) -> Any:
    """Half of an emoji, which an escape in `source` can spell, could not be encoded later."""
    if not re.search(r"\\u[dD][89a-fA-F]", source):
        return value
    return json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False)))


def plain_name(name: str) -> str:
    """A column's name without what differs between spellings of it."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def _parse_python(text: str) -> Any:
    plain = _NUMPY.sub(lambda found: (found["value"] or "") + "," * bool(found["gap"]), text)
    return ast.literal_eval(plain)
