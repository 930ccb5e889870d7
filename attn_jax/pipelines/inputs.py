"""Checks what a `Pipeline` is given. A dictionary or a table would otherwise pass for its keys."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from attn_jax.data.examples.dialogues import as_messages
from attn_jax.errors import UserError


def listed(texts: Any, name: str = "texts", *, pairs: bool = False) -> list[Any]:
    """A single string is a list of one."""
    return list(streamed(texts, name, pairs=pairs))


def streamed(texts: Any, name: str, *, pairs: bool = False) -> Iterator[Any]:
    items = [texts] if isinstance(texts, str) else _iterable(texts, name, "a list of strings")
    return (one_text(item, f"{name}[{place}]", pairs=pairs) for place, item in enumerate(items))


def grouped(groups: Any) -> Iterator[list[str]]:
    for place, group in enumerate(_iterable(groups, "groups", "lists of strings")):
        name = f"groups[{place}]"
        yield listed(_iterable(group, name, "a list of strings"), name)


def prompts_or_conversations(prompts: Any) -> list[Any]:
    """A single conversation is a list of one."""
    items = (
        [prompts]
        if isinstance(prompts, str)
        else list(_iterable(prompts, "prompts", "a list of strings"))
    )
    items = [items] if items and isinstance(items[0], Mapping) and "role" in items[0] else items
    first = items[0] if items else ""
    if isinstance(first, list | tuple) and any(isinstance(message, Mapping) for message in first):
        return [as_messages(each, f"prompts[{place}]") for place, each in enumerate(items)]
    return listed(items, "prompts")


def texts_or_words(texts: Any) -> list[Any]:
    items = [texts] if isinstance(texts, str) else _iterable(texts, "texts", "a list of texts")
    wanted = "a string or a list of words"
    return [
        item
        if isinstance(item, str)
        else listed(_iterable(item, f"texts[{n}]", wanted), f"texts[{n}]")
        for n, item in enumerate(items)
    ]


def paired(
    sources: Any, targets: Any, name: str = "targets", *, first: str = "sources"
) -> list[tuple[str, str]]:
    sources, targets = listed(sources, first), listed(targets, name)
    if len(sources) != len(targets):
        raise UserError(f"There are {len(sources):,} {first} and {len(targets):,} {name}.")
    return list(zip(sources, targets, strict=True))


def with_references(sources: Any, references: Any) -> list[tuple[str, ...]]:
    """Each source, and then its one reference or its several."""
    items = (
        [references]
        if isinstance(references, str)
        else _iterable(references, "references", "a list of strings")
    )
    each = [
        listed(own, f"references[{n}]")
        if isinstance(own, list | tuple) and own
        else [one_text(own, f"references[{n}]")]
        for n, own in enumerate(items)
    ]
    pairs = paired(sources, [own[0] for own in each], "references")
    return [(source, *own) for (source, _), own in zip(pairs, each, strict=True)]


def one_text(item: Any, name: str, *, pairs: bool = False) -> Any:
    if isinstance(item, str):
        return item
    parts = tuple(item) if isinstance(item, Sequence | np.ndarray) else ()
    if pairs and len(parts) in (1, 2) and all(isinstance(part, str) for part in parts):
        return parts
    raise _refusal(item, name, "a string" + " or a pair of strings" * pairs)


def _iterable(items: Any, name: str, wanted: str) -> Iterable[Any]:
    is_table = hasattr(items, "columns") and hasattr(items, "shape")
    if isinstance(items, Mapping | str | bytes) or is_table:
        raise _refusal(items, name, wanted)
    try:
        return iter(items)
    except TypeError:
        raise _refusal(items, name, wanted) from None


def _refusal(item: Any, name: str, wanted: str) -> UserError:
    has_columns = isinstance(item, Mapping) or hasattr(item, "columns")
    shown = " ".join(reprlib.repr(item).split())
    return UserError(
        f"{name} must be {wanted}, not the {type(item).__name__} {shown}."
        + " Pass the column that holds the text." * has_columns
    )
