"""Terms and their set translations: read from a table, and found in a text as whole words."""

import unicodedata
from collections.abc import Mapping

import regex

from attn_jax import notices
from attn_jax.data import languages
from attn_jax.data.tables import Table
from attn_jax.errors import UserError
from attn_jax.storage import PathLike

# Scripts that put no space between words, where a term may start at any character.
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_WORDS = regex.compile(rf"(?V1)[\w--{UNSPACED.pattern}]+|\S")
_HEADINGS = ("term", "source term"), ("target term",)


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
        words, found, start = _words(text), dict[str, None](), 0
        lower = tuple(word.lower() for word in words)
        while start < len(words):
            for end in range(min(len(words), start + self._longest), start, -1):
                if target := self._targets.get(words[start:end]) or self._targets.get(
                    lower[start:end]
                ):
                    found[target] = None
                    break
            start = end
        return list(found)


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORDS.findall(unicodedata.normalize("NFKC", text).replace("\u2019", "'")))


def read_glossary(
    path: PathLike,
    source: str | None = None,
    target: str | None = None,
    *,
    encoding: str | None = None,
) -> dict[str, str]:
    """A table of two columns, or one whose header names these languages."""
    table, columns = _columns(path, source, target, encoding)
    entries = dict[tuple[str, ...], tuple[int, str, str]]()
    for line, cells in table.select(columns):
        term, translation = (" ".join(cell.split()) for cell in cells)
        if not (term and translation):
            raise UserError(f"{path}, line {line}, lacks a term. Fill it in, or take the line out.")
        first, _, known = entries.setdefault(_words(term), (line, term, translation))
        if known != translation:
            raise UserError(
                f"{path} gives {term} as {known} on line {first}, and as {translation} on line "
                f"{line}. Keep one."
            )
    if not entries:
        raise UserError(f"{path} has a header and no terms.")
    notices.say(
        table.note({f"{len(entries):,} term(s)": columns[:1], "their translations": columns[1:]})
    )
    return {term: translation for _, term, translation in entries.values()}


def _columns(
    path: PathLike, source: str | None, target: str | None, encoding: str | None
) -> tuple[Table, list[int]]:
    table = Table.open(path, (), encoding=encoding)
    table.check_has_columns()
    # A row is a header only if both columns are named: "source" may well be a term.
    headed = Table.open(path, table.first_row, encoding=encoding)
    spoken = [languages.language_of(cell) for cell in table.first_row]

    def named(language: str | None, is_target: bool) -> int | None:
        if language and spoken.count(code := languages.language_of(language) or "") == 1:
            return spoken.index(code)
        names = languages.column_names(
            language or ("source", "target")[is_target], target=is_target
        )
        names += [*languages.loose_names(is_target), *_HEADINGS[is_target]]
        return next((column for column in map(headed.find, names) if column is not None), None)

    terms, translations = named(source, False), named(target, True)
    if terms is not None and translations is not None:
        return headed, [terms, translations]
    if table.width != 2:
        raise UserError(
            f"{path} has {table.width} columns. Keep two, or name them source and target in a header."
        )
    if all(spoken) and spoken[0] != spoken[1]:
        return headed, [1, 0] if terms == 1 or translations == 0 else [0, 1]
    return table, [0, 1]
