"""JSON files whose records hold lists or other records, and so are no tables."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from attn_jax.data.tables import plain_name, table_lines
from attn_jax.errors import UserError
from attn_jax.storage import PathLike


def json_records(path: PathLike, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """The values of JSON Lines, or the items of one array, each with the line that it starts on."""
    lines = ((n, line) for n, line in enumerate(table_lines(path, encoding), 1) if line.strip())
    head = list(itertools.islice(lines, 2))
    start = "".join("".join(line[:200] for _, line in head).split())
    is_array = bool(re.match(r"\[(\{|\[\[|\[$)", start))
    if is_array or (
        start[:1] == "{"
        and not any(line.rstrip().endswith("}") and line[0] == "{" for _, line in head)
    ):
        yield from _document("\n".join(table_lines(path, encoding)), path)
        return
    for number, line in itertools.chain(head, lines):
        yield number, parsed(line, f"{path}, line {number},")


def field(record: Any, names: Sequence[str], where: str, key: str | None = None) -> Any:
    """The value under the first of `names` that a record has. The config's `key` can name another."""
    if not isinstance(record, dict):
        raise UserError(f"{where} is not a JSON object with {names[0]!r}.")
    plain = {plain_name(name): value for name, value in record.items()}
    for name in map(plain_name, names):
        if name in plain:
            return plain[name]
    cure = f"Add it, or name another with {key}." if key else "Add it."
    raise UserError(f"{where} has no {names[0]!r}, but {', '.join(record) or 'nothing'}. {cure}")


def _document(text: str, path: PathLike) -> Iterator[tuple[int, Any]]:
    whole = parsed(text, str(path))
    if not isinstance(whole, list):
        yield 1, whole
        return
    skip, decoder = re.compile(r"[\s,]*"), json.JSONDecoder()
    line, before, at = 1, 0, text.index("[") + 1
    for record in whole:
        at = skip.match(text, at).end()  # type: ignore[union-attr]
        line, before, at = line + text.count("\n", before, at), at, decoder.raw_decode(text, at)[1]
        yield line, record


def parsed(text: str, where: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        place = (
            f" at line {error.lineno}"
            if isinstance(error, json.JSONDecodeError) and "\n" in text
            else ""
        )
        raise UserError(
            f"{where} is not valid JSON{place}: {getattr(error, 'msg', error)}."
        ) from None
    if re.search(r"\\u[dD][89a-fA-F]", text):  # half of an emoji could not be encoded later
        return json.loads(
            re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False))
        )
    return value
