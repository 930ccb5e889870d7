"""Paragraphs into sentences, and translated sentences back into paragraphs."""

from collections.abc import Iterable

import sentencex

from attn_jax.data.languages import language_of

# Chinese and Japanese put no space after these.
_WIDE_PUNCTUATION = tuple("。！？」』）")


def split_sentences(paragraph: str, language: str) -> list[str]:
    """By the abbreviations of the language, if its code is known. A blank text has no sentence.

    >>> split_sentences("Dr. Smith runs. So do I!", "en")
    ['Dr. Smith runs.', 'So do I!']
    """
    code = language_of(language) or language.lower()
    return [text for part in sentencex.segment(code, paragraph) if (text := part.strip())]


def join_sentences(sentences: Iterable[str]) -> str:
    """With a space between them, where the script has one.

    >>> join_sentences(["Ja.", "Nein."]), join_sentences(["你好。", "再见。"])
    ('Ja. Nein.', '你好。再见。')
    """
    spaced = (text + " " * (not text.endswith(_WIDE_PUNCTUATION)) for text in sentences)
    return "".join(spaced).removesuffix(" ")
