"""Several language pairs: where each one's text is, and the token that names a language."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from attn_jax.config import DataConfig
from attn_jax.data.files.splits import spellings
from attn_jax.data.languages import may_mean
from attn_jax.data.tokenizers import Tokenizer
from attn_jax.errors import UserError, suggestion
from attn_jax.storage import as_path

TARGET_TAG = ">>{}<<"
"""Ours and Marian's, which comes before the source (Johnson et al., 2017)."""
# M2M-100's and NLLB's, of which each side has its own.
_OWN_TAG = re.compile(r"__([a-z]{2,3})__|([a-z]{3}_[A-Z][a-z]{3})")


class Tags(NamedTuple):
    """The tokens that come before a source, and before a target."""

    source: tuple[int, ...] = ()
    target: tuple[int, ...] = ()


def for_each_pair(data: DataConfig) -> dict[str, DataConfig]:
    """The data of each direction alone, under its name."""
    if not data.pairs:
        return {f"{data.source}-{data.target}": data}
    return {f"{a}-{b}": _alone(data, a, b) for a, b in data.directions}


def corpora(data: DataConfig) -> dict[str, DataConfig]:
    """Each corpus of `data.mix` alone, by its path. Its files and columns are found afresh."""
    fresh = {"train": DataConfig().train, "columns": (), "mix": (), "tfds": None, "corpus": None}
    return {path: dataclasses.replace(data, path=path, **fresh) for path in data.shares}  # type: ignore[arg-type]


def asked(data: DataConfig, to: str | None, source: str | None) -> DataConfig:
    """`data` with the one direction that these languages choose, to find a table's columns by."""
    first, second = next(
        (pair for pair in data.directions if to in (None, pair[1])), data.directions[0]
    )
    return dataclasses.replace(data, pairs=(), source=source or first, target=to or second)


def split_of_pair(data: DataConfig, split: str) -> str:
    """`train.en-de` where a pair has files of its own, as in `train.en-de.en` or `train.de-en.tsv`."""
    folder = as_path(data.path or ".")
    stems = (
        f"{name}.{pair}"
        for name in spellings(split)
        for pair in (f"{data.source}-{data.target}", f"{data.target}-{data.source}")
    )
    names = [path.name for path in folder.iterdir()] if data.path and folder.is_dir() else []
    return next((stem for stem in stems if any(n.startswith(f"{stem}.") for n in names)), split)


def _alone(data: DataConfig, source: str, target: str) -> DataConfig:
    def filled(name: str | None) -> str | None:
        return name and name.replace("{source}", source).replace("{target}", target)

    path = filled(data.path)
    own = (as_path(path) / f"{a}-{b}" for a, b in ((source, target), (target, source)) if path)
    path = next((str(folder) for folder in own if folder.is_dir()), path)
    return dataclasses.replace(
        data, pairs=(), source=source, target=target, path=path, tfds=filled(data.tfds)
    )


def own_tags(tokenizer: Tokenizer) -> dict[str, int]:
    """Each language's token, in a vocabulary that tags both sides."""
    special = sorted(tokenizer.special)
    found = zip(map(_OWN_TAG.fullmatch, tokenizer.pieces(special)), special, strict=True)
    return {match[1] or match[2]: token for match, token in found if match}


@functools.lru_cache(maxsize=4)
def target_tags(tokenizer: Tokenizer, *, special_only: bool = False) -> dict[str, int]:
    """Each language's token, in a vocabulary that names the target before the source."""
    tokens = sorted(tokenizer.special) if special_only else range(tokenizer.size)
    named = zip(tokenizer.pieces(tokens), tokens, strict=True)
    return {name[2:-2]: token for name, token in named if re.fullmatch(r">>\S+<<", name)}


def is_multilingual(tokenizer: Tokenizer) -> bool:
    """Whether every source needs a tag from us. With Marian's, users may write it themselves."""
    return bool(own_tags(tokenizer) or target_tags(tokenizer, special_only=True))


def tags_for(
    tokenizer: Tokenizer, data: DataConfig, to: str | None = None, source: str | None = None
) -> Tags:
    """Languages that are not given are the model's own, where it has but one."""
    both, directions = own_tags(tokenizer), data.directions
    if source is not None and not (both or data.pairs):
        raise UserError("This model is not told the language of its source. Leave it out.")
    if not (data.pairs or to is not None or is_multilingual(tokenizer)):
        return Tags()
    targets = sorted({target for _, target in directions if target})
    table = both or target_tags(tokenizer) or _borrowed(tokenizer, data, targets)
    if to is None and len(targets) != 1:
        raise UserError(
            f"This model writes several languages. Choose one with to= or --to: "
            f"{', '.join(targets or table)}."
        )
    target = _token(table, targets[0] if to is None else to)
    if not both:
        if source is not None:  # it has no tag, but must be one that the model has learned
            _token(dict.fromkeys((own for own, _ in directions), 0), source)
        return Tags(source=(target,))
    # A tokenizer's own source alone is no more than its default.
    sources = sorted({a for a, b in directions if a and b and _token(table, b) == target})
    if source is None and len(sources) != 1:
        raise UserError(
            "This model reads several languages. Choose one with source= or --from: "
            f"{', '.join(sources or table)}."
        )
    return Tags((_token(table, sources[0] if source is None else source),), (target,))


def _borrowed(tokenizer: Tokenizer, data: DataConfig, targets: list[str]) -> dict[str, int]:
    """T5 and mT5 have no tags, and hardly use their last sentinels, which therefore stand in."""
    if not data.pairs:
        raise UserError("This model has no tags for languages, so it cannot be told one.")
    if len(targets) > len(tokenizer.sentinels):
        raise UserError(
            "data.pairs needs a token for each target language, and this vocabulary has none. Train "
            "one anew, or start from M2M-100, NLLB, T5 or mT5."
        )
    return dict(zip(targets, reversed(tokenizer.sentinels), strict=False))


def _token(table: Mapping[str, int], language: str) -> int:
    """By its code in the vocabulary, or by another name for the same language, as `fr` is for `fra_Latn`."""
    alike = [code for code in table if code.casefold() == language.casefold()] or [
        code for code in table if may_mean(language, code)
    ]
    if len(alike) > 1:
        raise UserError(f"The language {language} may be {' or '.join(alike)}. Name one of those.")
    if not alike:
        near = f" {suggestion(language, table)}" if len(table) > 20 else ""
        raise UserError(f"This model has no language {language}.{near} It has {', '.join(table)}.")
    return table[alike[0]]
