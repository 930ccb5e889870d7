"""From a tag for each word to entities, in any of the schemes IOB1, IOB2, IOBES, BILOU, BMES and IO."""

import re
from collections.abc import Collection, Iterator, Sequence

_PREFIXED = re.compile(r"([BIESLUM])(?:[-_](.+))?", re.IGNORECASE)
_SUFFIXED = re.compile(r"(.+)[-_]([BIESLUM])$")


def has_prefix(tag: str) -> bool:
    """Whether it says where in an entity its word stands, as `B-PER` and `PER-B` do."""
    return len(tag) > 2 and bool(_PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag))


def mark_entities(tags: Collection[str]) -> bool:
    """Whether these are tags of entities, and not plain ones such as parts of speech."""
    others = [tag for tag in tags if tag.upper() != "O"]
    if len(others) == len(tags):
        return all(map(has_prefix, tags))
    # One set of parts of speech has single letters, with O for a pronoun.
    return any(len(tag) > 1 for tag in others) or all(map(_PREFIXED.fullmatch, others))


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """The type, the first word and the end of each, as conlleval and seqeval read them.

    >>> list(entities(["O", "I-PER", "I-PER", "B-PER", "S-LOC"]))
    [('PER', 1, 3), ('PER', 3, 4), ('LOC', 4, 5)]
    """
    kind, start, closed = None, 0, True
    for place, tag in enumerate([*tags, "O"]):
        found = _PREFIXED.fullmatch(tag) or _PREFIXED.fullmatch(_SUFFIXED.sub(r"\2-\1", tag))
        prefix, own = (found[1].upper(), found[2] or "_") if found else ("I", tag)
        if closed or prefix in "BSU" or own != kind:
            if kind is not None:
                yield kind, start, place
            kind, start = None if tag.upper() == "O" else own, place
        closed = prefix in "ESLU"
