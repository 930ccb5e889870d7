"""`section.key=value`, as typed on a command line."""

import contextlib
import re
import tomllib
import typing
from typing import Annotated, Any, Literal

from attn_jax.config.checks import Names, without_none
from attn_jax.config.tables import Table, hint_of, nested
from attn_jax.errors import UserError

# An item of a list. Quotes around it let it hold a comma.
_ITEM = re.compile(r"""\s*("(?:\\.|[^"\\])*"|'[^']*'|[^,]*?)\s*(?:,|$)""")


def parse_override(text: str) -> Table:
    """One override as a nested table. The key's type decides how the value is read.

    >>> parse_override("train.steps=10_000"), parse_override("data.source=no")
    ({'train': {'steps': 10000}}, {'data': {'source': 'no'}})
    """
    key, equals, spelled = text.partition("=")
    key = key.strip()
    if not equals:
        raise UserError(f"{text!r} is not an override. Write section.key=value: train.steps=500.")
    return nested({key: _read(spelled, without_none(hint_of(key)))})


def _read(text: str, hint: Any) -> Any:
    """What cannot be read is passed on as text, for the config's own check to refuse."""
    if hint is Any:  # a part's option, whose type only the part knows
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(f"value = {text}")["value"]
    hint = tuple[str, ...] if hint is Names else hint
    origin = typing.get_origin(hint)
    if origin is Annotated:
        return _read(text, typing.get_args(hint)[0])
    if origin is tuple:
        items = "" if text.strip() == "none" else text.strip()
        if items.startswith("[") and items.endswith("]"):
            items = items[1:-1]
        return [_read(item, typing.get_args(hint)[0]) for item in _ITEM.findall(items) if item]
    if hint is str or origin is Literal:
        if text[:1] in ("'", '"'):
            with contextlib.suppress(tomllib.TOMLDecodeError):
                return tomllib.loads(f"value = {text}")["value"]
        return text
    word = text.strip().lower()
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(word)
    return {"true": True, "false": False, "none": None}.get(word, text)
