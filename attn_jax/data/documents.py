"""Running text: a sentence or a paragraph a line, with a blank line between documents."""

from collections.abc import Iterator

from attn_jax.config import DataConfig
from attn_jax.data import tfds
from attn_jax.data.splits import MissingSplit, Split, data_path, find_split
from attn_jax.data.text import COMPRESSED_SUFFIXES, read_texts
from attn_jax.storage import PathLike, as_path


def open_documents(data: DataConfig, split: str) -> Split:
    """(line,) records. A folder with a single text file in it is that file."""
    if data.path is None and data.tfds is not None:
        records = tfds.open_split(data.tfds, split, data.columns[:1] or ("text",))

        def read() -> Iterator[tuple[str, ...]]:
            for (text,) in records:
                yield from ((line,) for line in text.split("\n") if line.strip())
                yield ("",)

        return Split(records.name, read, records.files, records.settings)
    folder, endings = data_path(data), tuple(f".txt{end}" for end in ("", *COMPRESSED_SUFFIXES))
    files = (
        [path for path in folder.iterdir() if not path.name.startswith(".")]
        if folder.is_dir()
        else []
    )
    texts = [path for path in files if path.name.endswith(endings)]
    if (
        len(texts) == 1
        and data.train == DataConfig().train
        and not any(path.name.startswith("train.") and path not in texts for path in files)
    ):
        if split != data.train:
            raise MissingSplit(f"{folder} has only {texts[0].name}.")
        return file_documents(texts[0], encoding=data.encoding)
    return file_documents(
        find_split(data, split, (".txt", f".{data.source}")), encoding=data.encoding
    )


def file_documents(path: PathLike, *, encoding: str | None = None) -> Split:
    def read() -> Iterator[tuple[str, ...]]:
        return ((line,) for line in read_texts(path, encoding=encoding))

    return Split(str(path), read, [as_path(path)], encoding)
