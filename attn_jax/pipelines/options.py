"""The options of the methods that write. One that nothing would read is refused."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, TypedDict

from attn_jax.errors import UserError, suggestion

TooLong = Literal["cut"] | None


class Options(TypedDict, total=False):
    """How to write an output. What is left out, or None, is as the model's config says."""

    beam: int | None
    """1 is greedy. A model that samples by default then searches."""
    length_penalty: float | None
    max_length: int | None
    """Of the output, in tokens."""
    min_length: int | None
    temperature: float | None
    """This, `top_k` or `top_p` turns sampling on."""
    top_k: int | None
    top_p: float | None
    seed: int | None
    mbr: int | None
    """Draw so many samples, and keep that which is most like the rest by chrF (minimum Bayes risk)."""
    repetition_penalty: float | None
    """Above 1, a token that the text has already is less likely, by Transformers' rule."""
    stop: str | Sequence[str] | None
    """An output ends before the first of these."""
    prefix: str | None
    """Put before each text."""
    to: str | None
    """The language to write, for a model that has several."""
    source: str | None
    """The language of the texts, for a model that must be told, as M2M-100 and NLLB must."""
    split_sentences: bool | None
    """Translate each sentence of a text apart, and join the results. A model of sentences does."""
    glossary: Mapping[str, str] | None
    """Source terms, and the target term that the output must have wherever one occurs."""
    placeholders: bool | None
    """Keep each `<b>`, `{name}` and `%s` of a text in its translation. A model of sentences does."""
    batch_size: int | None
    """Sentences that are decoded at once."""
    too_long: TooLong
    """With "cut", a text over the model's limit is cut, where it would else be refused."""
    task: str | None
    """Which task of a multi-task model."""


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not None."""
    for unknown in options.keys() - Options.__annotations__:
        raise TypeError(f"Unknown option {unknown}. {suggestion(unknown, Options.__annotations__)}")
    if options.get("too_long") not in (None, "cut"):
        raise UserError(f'too_long is "cut" or None, not {options["too_long"]!r}.')
    return {name: value for name, value in options.items() if value is not None}


def refuse_unread(options: Mapping[str, Any], read: Collection[str], why: str) -> None:
    if unread := [name for name in given(options) if name not in (*read, "task", "too_long")]:
        raise UserError(f"{why}, so there is no use for {' or '.join(unread)}.")
