"""Which files hold a split."""

import glob
import re
from collections.abc import Sequence

from etils import epath

from attn_jax.config import DataConfig
from attn_jax.data.files.records import plain_suffix
from attn_jax.data.files.splits import MissingSplit, spellings
from attn_jax.data.files.text import COMPRESSED_SUFFIXES
from attn_jax.errors import UserError
from attn_jax.storage import as_path, is_remote

_NO_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")
_SHARD = re.compile(r"(?<!\d)\d+-of-(\d+)")


def find_files(
    data: DataConfig, split: str, suffixes: Sequence[str], *, any_names: bool = False
) -> list[epath.Path]:
    """In the order of their names. Several must be numbered shards, unless `any_names` will do."""
    if data.path is not None and is_pattern(data.path):
        return _matching(data, split)
    path = data_path(data)
    folder = path if path.is_dir() else path.parent
    if is_pattern(split):
        return _glob(str(folder / split), "A split")
    if folder != path and split == data.train:
        return [path]
    if folder != path and split in spellings("val") and not path.name.startswith("train."):
        raise MissingSplit(f"{path} is one file. Name another in data.validation, or a folder.")
    there, former = _files_in(folder, suffixes), data.edition == 1
    books = [file for file in there if plain_suffix(file) == ".txt"]
    is_default = data.train == DataConfig().train
    if any_names and is_default and folder == path and len(books) == 1:
        others = [file for file in (path.iterdir() if former else there) if file not in books]
        if not any(not former or _is_named(file.name, ["train"]) for file in others):
            if split == data.train:
                return books
            there = []
    for name in spellings(split):
        exact = [file for end in suffixes if (file := find_file(folder, [name + end]))]
        if len(exact) > 1 and not former:
            raise _unclear(folder, exact, split, data)
        bare = find_file(folder, [f"{name}.{data.source}"] * any_names + [name])
        if (file := next(iter(exact), bare)) and (there or file not in books):
            return [file]
    if "/" in split and (named := as_path(split)).exists():
        return _files_in(named, suffixes) or [named]
    there = there or _files_in(folder / "data", suffixes)  # as in a clone of a data set
    found = [file for file in there if _is_named(file.name, spellings(split))]
    found = found or [f for name in spellings(split) for f in _files_in(folder / name, suffixes)]
    if split == data.train and is_default:
        usable = [file for file in there if not _is_held_back(file.name, data)]
        # Among books, `night-train.txt` and `acid-test.txt` may be books too.
        tests = [] if found or data.test else [f for f in there if _is_named(f.name[1:], ["test"])]
        doubtful = tests or set(found) & set(there)
        if any_names and not former and doubtful and set(usable) - set(found):
            raise _unclear(folder, sorted({*doubtful, *usable}), split, data)
        found = found or usable
    if not found:
        raise missing(folder, spellings(split)[0] + suffixes[0])
    if not any_names and len({re.sub(r"\d+(-[0-9a-f]{16})?", "", f.name) for f in found}) > 1:
        raise _unclear(folder, found, split, data)
    counts = {int(shard[1]) for file in found if (shard := _SHARD.search(file.name))}
    if len(counts) == 1 and len(found) < max(counts) and not former:
        raise UserError(
            f"{folder} has {len(found)} of the {max(counts)} shards of {split}. Fetch the others, "
            f"or take just these with the pattern data.path={found[0].parent / '*'}."
        )
    return found


def data_path(data: DataConfig) -> epath.Path:
    if data.path is None and data.tfds:
        raise UserError("This task reads files, and not data.tfds. Set data.path to a folder.")
    if data.path is None:
        raise UserError("No data is named. Set data.path to a folder, or data.tfds to a data set.")
    path = as_path(data.path)
    if not path.exists():
        raise UserError(f"data.path: {data.path} does not exist.")
    return path


def find_file(folder: epath.Path, names: Sequence[str]) -> epath.Path | None:
    """The first of `names` that is in the folder, plain or compressed."""
    candidates = (folder / (name + end) for name in names for end in ("", *COMPRESSED_SUFFIXES))
    return next((path for path in candidates if path.exists() and not path.is_dir()), None)


def missing(folder: epath.Path, name: str) -> MissingSplit:
    there = sorted(path.name for path in folder.iterdir())
    listing = ", ".join(there[:12]) + (", ..." if len(there) > 12 else "")
    return MissingSplit(
        f"{folder} has no {name}; it holds {listing or 'nothing'}. The keys data.train, "
        "data.validation, data.source and data.target choose the files."
    )


def is_pattern(name: str) -> bool:
    return bool(re.search(r"[*?\[]", name)) and not as_path(name).exists()


def _unclear(
    folder: epath.Path, files: list[epath.Path], split: str, data: DataConfig
) -> UserError:
    key = {data.train: "train", data.validation: "validation"}.get(split, "test")
    return UserError(
        f"{folder} has {', '.join(file.name for file in files[:5])}, and it is not clear which are "
        f"{split}. Name one, as in data.{key}={files[0].name}, or several by a pattern with *."
    )


def _matching(data: DataConfig, split: str) -> list[epath.Path]:
    """Where `data.path` is a pattern. It is the training data, less the files of other splits."""
    files = _glob(str(data.path), "data.path")

    def of(split: str) -> list[epath.Path]:
        if is_pattern(split) or ("/" in split and as_path(split).exists()):
            return _glob(split, "A split")
        return [file for file in files if _is_named(file.name, spellings(split))]

    if split == data.train:
        others = {*of(data.validation), *of(data.test or "test")}
        return [f for f in files if not (f in others or _is_named(f.name, _NO_DATA))] or files
    if not (found := of(split)) or found == files:
        raise MissingSplit(f"{data.path} has no {split}. Name a file in data.validation.")
    return found


def _glob(pattern: str, what: str) -> list[epath.Path]:
    if is_remote(pattern):
        root = re.split(r"/[^/]*[*?\[]", pattern)[0]
        found = list(as_path(root).glob(pattern[len(root) + 1 :]))
    else:
        found = [as_path(name) for name in glob.glob(str(as_path(pattern)), recursive=True)]
    if not (files := sorted(path for path in found if not path.is_dir())):
        raise UserError(f"{what}: no file matches {pattern}.")
    return files


def _files_in(folder: epath.Path, suffixes: Sequence[str]) -> list[epath.Path]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    # Hugging Face's `save_to_disk` writes a state.json, and `map` its caches, beside the data.
    hidden = re.compile(r"\.|state\.json$|cache-\w+\.arrow$")
    visible = (p for p in paths if not (hidden.match(p.name) or _is_named(p.name, _NO_DATA)))
    return [path for path in visible if plain_suffix(path) in suffixes and not path.is_dir()]


def _is_held_back(name: str, data: DataConfig) -> bool:
    return _is_named(name, (*spellings("val"), "test", data.validation, data.test or "test"))


def _is_named(name: str, words: Sequence[str]) -> bool:
    """Whether one of them stands by itself in it, as `train` does in `c4-train.00012.json.gz`."""
    either = "|".join(map(re.escape, words))
    return bool(re.search(rf"(?<![a-z])({either})(?![a-z])", name, re.IGNORECASE))
