"""Prompts with their completions, and conversations: what a causal model learns to answer."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attn_jax.config import DataConfig
from attn_jax.data.examples.documents import Documents
from attn_jax.data.examples.resolver import Found, named
from attn_jax.data.examples.roles import Roles
from attn_jax.data.files.cells import Cell, as_list
from attn_jax.data.files.records import TABLE_SUFFIXES, parsed, plain_suffix
from attn_jax.data.files.splits import Split
from attn_jax.data.files.tables import Table
from attn_jax.errors import UserError, suggestion
from attn_jax.storage import PathLike

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT = {"from": "role", "value": "content", "human": "user", "gpt": "assistant"}


class Dialogues(Roles):
    """(place, prompt, completion) records, with two texts or two lists of messages."""

    text_names = (
        ("messages",),
        ("conversations",),
        ("prompt", "completion"),
        ("prompt", "response"),
        ("instruction", "output"),
        ("instruction", "response"),
    )
    nouns = ("dialogues", "")

    def check(self, table: Table, found: Found, data: DataConfig, *, training: bool) -> None:
        needed = named(table, ["system", "input", "context", "tools"], found.texts)
        if (needed := [name for name in needed if table.columns[name].cells]) and not data.columns:
            raise UserError(
                f"The responses of {table.name} may depend on its {table.listing(needed)}. Put that "
                f"in the prompts, or do without it: data.columns={','.join(found.texts)}."
            )

    def examples(self, table: Table, found: Found, labels: Sequence[str]) -> Iterator[tuple]:
        for where, cells in table.select(found.texts, lists=found.texts):
            if cells[1:] and not _has_messages(cells[0]):
                if not all(isinstance(cell, str) and cell.strip() for cell in cells):
                    raise UserError(f"{where}, needs a prompt and a completion, each one text.")
                yield where, *cells
                continue
            *prompt, completion = (
                as_messages(as_list(cell) or cell, f"{where},") for cell in cells
            )
            roles = [message["role"] for message in completion]
            if "assistant" not in roles[not prompt :]:
                raise UserError(f"{where}, has no response of the assistant to learn. Add one.")
            yield where, prompt[0] if prompt else [], completion


class TextOrDialogues(Documents):
    """Running text, unless a table's columns are those of dialogues. Its split then has two `texts`."""

    def split(
        self, files: Sequence[PathLike], data: DataConfig, labels: Sequence[str], *, training: bool
    ) -> Split:
        if plain_suffix(files[0]) in TABLE_SUFFIXES and not (training and data.edition == 1):
            table = Dialogues().table(files[0], data, labels, training=training)
            if not all(map(table.find, data.found_columns)):  # it may be of the other sort
                data = dataclasses.replace(data, found_columns=())
            if self._has_dialogues(table, data):
                found = Dialogues().split(files, data, labels, training=training)
                return dataclasses.replace(found, texts=2)
        return super().split(files, data, labels, training=training)

    def _has_dialogues(self, table: Table, data: DataConfig) -> bool:
        chosen = data.found_columns or data.columns or self.named_texts(table, data)
        if not chosen:
            return bool(Dialogues().named_texts(table, data))
        column = table.columns.get(table.find(chosen[0]) or "")
        return len(chosen) > 1 or bool(column and column.mostly(_has_messages))


def said_in(line: str, where: str) -> list[dict[str, Any]]:
    """A line of a command's input: a user's message, or JSON with a list of messages."""
    if not re.match(r'\s*(\[\s*\{|\{\s*"messages")', line):
        return [{"role": "user", "content": line}]
    found = parsed(line, where)
    return as_messages(found["messages"] if isinstance(found, dict) else found, where)


def as_messages(items: Any, where: str) -> list[dict[str, Any]]:
    """A conversation, checked, and with `role` and `content` whatever ShareGPT's format calls them."""
    if not (
        isinstance(items, list | tuple) and items and all(isinstance(m, Mapping) for m in items)
    ):
        raise UserError(
            f"{where} has {str(items)[:40]!r} where a list of messages is due, such as "
            '[{"role": "user", "content": "Hello"}].'
        )
    messages = []
    for number, item in enumerate(items, 1):
        message = {_SHAREGPT.get(key, key): each for key, each in item.items() if each is not None}
        role, content = str(message.get("role")).lower(), message.get("content")
        if (role := _SHAREGPT.get(role, role)) not in _ROLES:
            raise UserError(
                f"{where} has the role {message.get('role')!r} in message {number}. "
                + suggestion(role, _ROLES)
            )
        if isinstance(content, list) and all(_is_text(part) for part in content):
            message["content"] = content = "".join(part["text"] for part in content)
        if not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
            raise UserError(f"{where} has no text as the content of message {number}. Add it.")
        messages.append(message | {"role": role})
    return messages


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _has_messages(cell: Cell) -> bool:
    """A survey keeps only the start of a long cell."""
    start = "".join(str(cell)[:300].split()).replace("'", '"')
    return start.startswith('[{"') and any(
        f'"{key}":' in start for key in ("role", "content", "from")
    )
