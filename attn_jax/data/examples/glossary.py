"""Terms and their set translations: read from a table, and found in a text as whole words."""

import itertools
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

import regex

from attn_jax.config import DataConfig
from attn_jax.data.examples.pairs import Pairs
from attn_jax.data.examples.resolver import Found
from attn_jax.data.examples.roles import Roles
from attn_jax.data.files.tables import Table
from attn_jax.errors import UserError
from attn_jax.storage import PathLike

# Scripts that put no space between words, where a term may start at any character.
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
# A word, or any other character with its accents.
_WORDS = regex.compile(rf"(?V1)[\w--{UNSPACED.pattern}]+|\S[\p{{M}}\uFF9E\uFF9F]*")


class Glossary:
    """A term without capitals matches in any case. Of terms that overlap, the first and longest counts.

    >>> Glossary({"dog": "Hund", "hot dog": "Hotdog", "US": "USA"}).applying("Hot dog for us, dogs!")
    ['Hotdog']
    """

    def __init__(self, entries: Mapping[str, str]) -> None:
        if not isinstance(entries, Mapping):
            raise UserError('A glossary is a dictionary of terms, such as {"dog": "Vierbeiner"}.')
        self._targets = dict[tuple[str, ...], str]()
        for source, target in entries.items():
            if not all(isinstance(term, str) and term.strip() for term in (source, target)):
                raise UserError(
                    f"The glossary has {source!r}: {target!r}, where two terms are due."
                )
            self._targets[_words(source)] = " ".join(target.split())
        self._longest = max(map(len, self._targets), default=0)

    def applying(self, text: str) -> list[str]:
        """The target terms for this text, each once."""
        return list(dict.fromkeys(target for _, target in self.found_in(text)))

    def found_in(self, text: str) -> Iterator[tuple[tuple[int, int], str]]:
        """Where each source term starts and ends, with its target term."""
        words, spans, start = _words(text), word_spans(text), 0
        lower = tuple(word.lower() for word in words)
        while start < len(words):
            for end in range(min(len(words), start + self._longest), start, -1):
                if target := self._targets.get(words[start:end]) or self._targets.get(
                    lower[start:end]
                ):
                    yield (spans[start][0], spans[end - 1][1]), target
                    break
            start = end


def word_spans(text: str) -> list[tuple[int, int]]:
    """A mark of punctuation counts as a word, and so does each character of a script without spaces."""
    return [found.span() for found in _WORDS.finditer(text)]


def occurrences(term: str, text: str) -> list[tuple[int, int]]:
    """As whole words, in the same case."""
    words, spans, wanted = _words(text), word_spans(text), _words(term)
    starts = (n for n in range(len(words)) if words[n : n + len(wanted)] == wanted)
    return [(spans[n][0], spans[n + len(wanted) - 1][1]) for n in starts]


def _words(text: str) -> tuple[str, ...]:
    words = _WORDS.findall(text.replace("\u2019", "'"))
    return tuple(unicodedata.normalize("NFKC", word) for word in words)


class _Terms(Pairs):
    """(term, translation, place) records. `source` may well be a term, so a header names both."""

    text_names = tuple(itertools.product(("term", "source term"), ("target term", "translation")))
    sentence_pairs = False
    nouns = ("terms", "their translations", "")

    def names(self, data: DataConfig) -> list[str]:
        return []

    def named_texts(self, table: Table, data: DataConfig) -> list[str]:
        return super().named_texts(table, data) or Roles.named_texts(self, table, data)

    def guess_texts(self, table: Table, targets: list[str]) -> list[str]:
        if len(table.names) != 2:
            raise UserError(
                f"{table.name} has {len(table.names)} columns. Keep two, or name them source and "
                "target in a header."
            )
        return table.names

    def examples(self, table: Table, found: Found, labels: Sequence[str]) -> Iterator[tuple]:
        return ((*cells, where) for where, cells in table.select(found.texts))


def read_glossary(
    path: PathLike,
    source: str | None = None,
    target: str | None = None,
    *,
    encoding: str | None = None,
) -> dict[str, str]:
    """A table of two columns, or one whose header names these languages."""
    entries = dict[tuple[str, ...], tuple[str, str, str]]()
    data = DataConfig(source=source or "source", target=target or "target")
    for *cells, where in _Terms().open_file(path, data, encoding=encoding).announced():
        term, translation = (" ".join(cell.split()) for cell in cells)
        if not (term and translation):
            raise UserError(f"{where}, lacks a term. Fill it in, or take the line out.")
        first, _, known = entries.setdefault(_words(term), (where, term, translation))
        if known != translation:
            raise UserError(
                f"{where}, gives {term} as {translation}, and {first}, as {known}. Keep one."
            )
    if not entries:
        raise UserError(f"{path} has a header and no terms.")
    return {term: translation for _, term, translation in entries.values()}
