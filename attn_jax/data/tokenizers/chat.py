"""Conversations as tokens, by a model's chat template, which runs in Jinja's sandbox."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox

from attn_jax.data.tokenizers.base import Tokenizer, shared_start
from attn_jax.errors import UserError, first_line

Message = Mapping[str, Any]
Example = tuple[list[int], list[bool]]
"""Tokens, and whether each is a part of a response."""

# Unicode keeps these for a program's own use. The first disarms a marker that a message spells.
_DISARM, _OPEN, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_OURS = dict.fromkeys(map(ord, _DISARM + _OPEN + _CLOSE))
_GENERATION = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")
_TRAINING_DAY = datetime.datetime(2025, 1, 1)  # so that a run has the same rows on any day
PLAIN = (
    "{{ START }}{% for message in messages %}{{ message.role | capitalize }}:\n"
    "{{ message.content }}{{ END }}{% endfor %}{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


def own_template(tokenizer: Tokenizer) -> str | None:
    found = getattr(tokenizer, "settings", {}).get("chat_template")
    if isinstance(found, list):  # of several, by name
        return next((each["template"] for each in found if each.get("name") == "default"), None)
    return found


def plain_template(tokenizer: Tokenizer) -> str:
    """For a model that has none. The end token closes each turn, so no text can forge one."""
    start, end = ("".join(tokenizer.pieces(t)) for t in (tokenizer.before_prompt, [tokenizer.end]))
    return PLAIN.replace("START", json.dumps(start)).replace("END", json.dumps(end))


@dataclasses.dataclass(frozen=True)
class Chat:
    tokenizer: Tokenizer
    template: str

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the assistant goes on."""
        return self._tokens(self._text(messages, asks=True, day=datetime.datetime.now()))

    def examples(self, messages: Sequence[Message], given: int = 0) -> Iterator[Example]:
        """Of the responses after the `given` messages. A template that rewrites the past makes several."""
        ids, scored = list[int](), list[bool]()
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or turn < max(given, 1):
                continue
            longer = self._tokens(text := self._text(messages[: turn + 1], asks=False))
            if longer[: len(ids)] != ids:
                yield ids, scored
                scored = []
            # A template may mark its responses. Else one is what follows the prompt for it.
            before = text.rpartition(_OPEN)[0] or self._text(messages[:turn], asks=True)
            start = max(1, shared_start(self._tokens(before), longer))
            end = len(self._tokens(text.rpartition(_CLOSE)[0] or text))
            ids = longer
            scored = scored + [start <= place < end for place in range(len(scored), len(ids))]
        yield ids, scored

    @property
    def turn_ends(self) -> tuple[int, ...]:
        """The special token after a response, if any. A base model's end token may be another."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "zzz"}]
        after = self._tokens(self._text(turns, asks=False).rpartition("zzz")[2])
        return tuple(token for token in after if token in self.tokenizer.special)[:1]

    def _text(
        self, messages: Sequence[Message], *, asks: bool, day: datetime.datetime = _TRAINING_DAY
    ) -> str:
        settings = getattr(self.tokenizer, "settings", {})
        names = {key: name for key, name in settings.items() if key.endswith("_token")}
        names.setdefault("eos_token", self.tokenizer.pieces([self.tokenizer.end])[0])
        try:
            return _compiled(self.template).render(
                names,
                messages=self._disarmed(list(messages)),
                add_generation_prompt=asks,
                strftime_now=day.strftime,
                tools=None,
                documents=None,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"The chat template fails on it: {first_line(error)}") from None

    def _disarmed(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._disarmed(key): self._disarmed(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._disarmed, value))
        if isinstance(value, str):
            value = value.translate(_OURS)
            return self.tokenizer.markers.sub(lambda found: _DISARM.join(found[0]), value)
        return value if isinstance(value, int | float | None) else str(value)

    def _tokens(self, text: str) -> list[int]:
        text = text.replace(_OPEN, "").replace(_CLOSE, "")
        # A Hugging Face tokenizer has its own rules for the spaces beside a marker. Ours would drop them.
        if _DISARM not in text and hasattr(self.tokenizer, "settings"):
            return self.tokenizer.encode_prompts([text])[0]
        ids = list[int]()
        for place, part in enumerate(self.tokenizer.markers.split(text)):
            read = self.tokenizer.encode_prompts if place % 2 else self.tokenizer.encode
            ids += read([part.replace(_DISARM, "")])[0]
        return ids


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    """With the settings and the names that Transformers gives a template."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    def as_filter(tag: re.Match[str]) -> str:
        return f"{tag[1]} {'endfilter' if tag[2] else 'filter generation'} {tag[3]}"

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters |= {"tojson": as_json, "generation": lambda text: _OPEN + text + _CLOSE}
    return sandbox.from_string(_GENERATION.sub(as_filter, template), {"raise_exception": refuse})
