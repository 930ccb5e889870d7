"""Questions on passages: SQuAD 1.1 and 2.0, and tables such as Hugging Face's data sets have."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from attn_jax.data.examples.resolver import Found, named, only
from attn_jax.data.examples.roles import Roles
from attn_jax.data.files.cells import as_list, plain_name
from attn_jax.data.files.records import TABLE_SUFFIXES, Records, parsed, read_records
from attn_jax.data.files.tables import Table
from attn_jax.errors import UserError
from attn_jax.storage import PathLike


class Question(NamedTuple):
    question: str
    context: str
    answers: tuple[str, ...]
    """Every accepted one; none if the passage has no answer."""
    starts: tuple[int | None, ...]
    """Where the file says that each is, in characters."""
    where: str
    """For messages."""

    def stated_span(self) -> tuple[int, int] | None:
        """The first answer that is where the file says, without any spaces around it."""
        for answer, start in zip(self.answers, self.starts, strict=True):
            if start is not None and start >= 0 and self.context.startswith(answer, start):
                return start + len(answer) - len(answer.lstrip()), start + len(answer.rstrip())
        return None

    def span(self) -> tuple[int, int] | None:
        """Failing that, the place of its text that is nearest to the stated one."""
        if stated := self.stated_span():
            return stated
        for answer, start in zip(self.answers, self.starts, strict=True):
            found = [match.span() for match in re.finditer(re.escape(answer.strip()), self.context)]
            if found:
                return min(found, key=lambda span: abs(span[0] - (start or 0)))
        return None


def read_questions(path: PathLike, encoding: str | None) -> Records:
    """As `read_records`, with a record for each of SQuAD's questions."""
    for where, record in read_records(path, encoding):
        yield from _unnested(record, where, {})


class Questions(Roles):
    """Records of a `Question` each."""

    text_names = (("question", "context"),)
    target_names = ("answers", "answer")
    counts = (2,)
    nouns = ("questions", "contexts", "answers")
    suffixes = (*TABLE_SUFFIXES[2:], *TABLE_SUFFIXES[:2], "-v1.1.json", "-v2.0.json")
    reader = read_questions

    def guess_targets(self, table: Table, texts: list[str], labels: Sequence[str]) -> list[str]:
        by_place = table.names[2:] if table.header is None else []
        return only(table, named(table, self.target_names)[:1] or by_place, "answers")

    def examples(self, table: Table, found: Found, labels: Sequence[str]) -> Iterator[Question]:
        starts = [] if table.former else named(table, ["answer_start"])
        columns = [*found.targets, *starts]
        for where, cells in table.select([*found.texts, *columns], lists=columns):
            question, context = map(str, cells[:2])
            if not (question.strip() and context.strip()):
                lacking = found.texts[bool(question.strip())]
                raise UserError(f"{where}, has no {lacking!r}. Add it, or delete the record.")
            # An answer such as [1] is a text of its passage, and no list.
            given, *start = (
                cell if isinstance(cell, str) and cell in context else as_list(cell)
                for cell in cells[2:]
            )
            given = cells[2] if given is None else given
            if starts and cells[3] != "":
                given = [{"text": given, "answer_start": start[0] or cells[3]}]
            answers = _answers(given, where)
            texts, places = zip(*answers, strict=True) if answers else ((), ())
            yield Question(question.strip(), context, texts, places, where)


def asked_in(line: str, context: str | None, where: str) -> tuple[str, str]:
    """The question on a line of a stream, and its context: the given one, or else the line's own."""
    question: Any = line
    if line.lstrip().startswith('{"'):
        record = {plain_name(key): value for key, value in parsed(line, where).items()}
        question = record.get("question")
        context = record.get("context") if context is None else context
    elif context is None and "\t" in line:
        question, context = line.split("\t", 1)
    if not (isinstance(question, str) and isinstance(context, str)):
        raise UserError(
            f"{where} needs a question and its context. Put a tab between them, or give one context "
            "for all with --context or --context-file."
        )
    return question, context


def _unnested(record: Any, where: str, shared: dict[str, Any]) -> Records:
    """SQuAD nests articles in `data`, `paragraphs` in those, and questions in each one's `qas`."""
    if not isinstance(record, dict):
        yield where, [[v] if isinstance(v, dict) else v for v in _listed(record)]
        return
    keys = {plain_name(key): key for key in record}
    for level in ("data", "paragraphs", "qas"):
        if level in keys and isinstance(inner := record[keys[level]], list):
            shared = shared | {key: value for key, value in record.items() if value is not inner}
            for place, each in enumerate(inner):
                yield from _unnested(each, f"{where}, {level}[{place}]", shared)
            return
    flat = shared | {key: [v] if isinstance(v, dict) else v for key, v in record.items()}
    if record.get(keys.get("isimpossible")) is True:
        flat[keys.get("answers", keys.get("answer", "answers"))] = []
    yield where, flat


def _answers(value: Any, where: str) -> list[tuple[str, int | None]]:
    """A list of records, a record of lists, or bare texts."""
    found: list[tuple[Any, Any]] = []
    for each in _listed(value):
        if not isinstance(each, dict):
            found.append((each, None))
            continue
        keys = {plain_name(key): part for key, part in each.items()}
        if "text" not in keys:
            raise UserError(f"{where}, has an answer without 'text'. Add it.")
        texts, starts = _listed(keys["text"]), _listed(keys.get("answerstart"))
        if starts and len(starts) != len(texts):
            raise UserError(
                f"{where}, has {len(texts)} answer(s) and {len(starts)} answer_start(s)."
            )
        found += zip(texts, starts or [None] * len(texts), strict=True)
    for text, start in found:
        if not isinstance(text, str) or not re.fullmatch(r"None|-?\d{1,9}(\.0)?", str(start)):
            raise UserError(f"{where}, needs a text and a whole answer_start for each answer.")
    return [
        (text, None if start is None else int(float(start)))
        for text, start in found
        if text.strip()
    ]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
