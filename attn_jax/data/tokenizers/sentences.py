"""Paragraphs into sentences, and translated sentences back into paragraphs."""

import html
from collections.abc import Iterable

import sentencex

from attn_jax.data.languages import language_of

# Chinese and Japanese put no space after these.
_WIDE_PUNCTUATION = tuple("。！？」』）")


def split_sentences(paragraph: str, language: str) -> list[str]:
    """By the abbreviations of the language, if its code is known. A blank text has no sentence.

    >>> split_sentences("Dr. Smith runs. So do I!", "en")
    ['Dr. Smith runs.', 'So do I!']
    >>> split_sentences("It says &quot; Stop . &quot;", "en")
    ['It says &quot; Stop . &quot;']
    """
    code = language_of(language) or language.lower()
    sentences = list[str]()
    for part in sentencex.segment(code, paragraph):
        # Alone, a closing quote or an emoji would make a model invent a sentence.
        if sentences and not (_has_word(part) and _has_word(sentences[-1])):
            sentences[-1] += part
        else:
            sentences.append(part)
    return [text for part in sentences if (text := part.strip())]


def _has_word(text: str) -> bool:
    return any(map(str.isalnum, html.unescape(text)))


def join_sentences(sentences: Iterable[str]) -> str:
    """With a space between them, where the script has one.

    >>> join_sentences(["Ja.", "Nein."]), join_sentences(["你好。", "再见。"])
    ('Ja. Nein.', '你好。再见。')
    """
    spaced = (text + " " * (not text.endswith(_WIDE_PUNCTUATION)) for text in sentences)
    return "".join(spaced).removesuffix(" ")
