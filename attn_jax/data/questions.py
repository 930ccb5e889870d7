"""Questions on passages: SQuAD 1.1 and 2.0, and the flat records of Hugging Face's data sets."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from attn_jax.config import DataConfig
from attn_jax.data.records import field, json_records, parsed
from attn_jax.data.splits import Split
from attn_jax.data.tables import is_json, plain_name
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path

SUFFIXES = (".json", ".jsonl", "-v1.1.json", "-v2.0.json")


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


def file_questions(path: PathLike, data: DataConfig) -> Split:
    """Records of a `Question` each. `data.columns` and `data.label` rename a flat record's keys."""
    if len(data.columns) not in (0, 2):
        raise UserError("Answering takes two data.columns, as in data.columns=question,context.")
    if not is_json(path, data.encoding):
        raise UserError(
            f"{path} is not JSON. Answering reads SQuAD's JSON, or JSON Lines with a question, a "
            "context and answers in each."
        )

    def read() -> Iterator[Question]:
        for line, record in json_records(path, data.encoding):
            yield from _questions(record, f"{path}, line {line}", data)

    return Split(str(path), read, [as_path(path)], (data.columns, data.label, data.encoding))


def asked_in(line: str, context: str | None, where: str) -> tuple[str, str]:
    """The question on a line of a stream, and its context: the given one, or else the line's own."""
    if line.lstrip().startswith('{"'):
        record = parsed(line, where)
        question = field(record, ["question"], where)
        context = field(record, ["context"], where) if context is None else context
    elif context is None and "\t" in line:
        question, context = line.split("\t", 1)
    else:
        question = line
    if not (isinstance(question, str) and isinstance(context, str)):
        raise UserError(
            f"{where} needs a question and its context. Put a tab between them, or give one context "
            "for all with --context or --context-file."
        )
    return question, context


def _questions(
    record: Any, where: str, data: DataConfig, context: Any = None
) -> Iterator[Question]:
    """SQuAD nests articles in `data`, `paragraphs` in those, and questions in each one's `qas`."""
    question_key, context_key = data.columns or ("question", "context")
    if isinstance(record, list) and len(record) == 3 and isinstance(record[0], str):
        record = dict(
            zip((question_key, context_key, data.label or "answers"), record, strict=True)
        )
    keys = {plain_name(key): key for key in record} if isinstance(record, dict) else {}
    context = record[keys[plain_name(context_key)]] if plain_name(context_key) in keys else context
    for level in ("data", "paragraphs", "qas"):
        if level in keys and isinstance(inner := record[keys[level]], list):
            for place, each in enumerate(inner):
                yield from _questions(each, f"{where}, {level}[{place}]", data, context)
            return
    question = field(record, [question_key], f"{where},", "data.columns")
    context = (
        field(record, [context_key], f"{where},", "data.columns") if context is None else context
    )
    if not (isinstance(question, str) and isinstance(context, str)):
        raise UserError(f"{where}, needs one text as its question, and one as its context.")
    impossible = "isimpossible" in keys and record[keys["isimpossible"]] is True
    names = [data.label] if data.label else ["answers", "answer"]
    answers = [] if impossible else _answers(field(record, names, f"{where},", "data.label"), where)
    texts, starts = zip(*answers, strict=True) if answers else ((), ())
    yield Question(question.strip(), context, texts, starts, where)


def _answers(value: Any, where: str) -> list[tuple[str, int | None]]:
    """A list of records, a record of lists, or bare texts."""
    found: list[tuple[Any, Any]] = []
    for each in _listed(value):
        if not isinstance(each, dict):
            found.append((each, None))
            continue
        texts = _listed(field(each, ["text"], f"{where}, has an answer that"))
        starts = _listed(next((v for k, v in each.items() if plain_name(k) == "answerstart"), None))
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
