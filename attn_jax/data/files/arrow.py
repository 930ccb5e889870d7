"""Parquet and Arrow files, a batch at a time."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from attn_jax.data.files.text import open_bytes
from attn_jax.errors import UserError, first_line
from attn_jax.storage import PathLike

SUFFIXES = (".parquet", ".arrow", ".feather")
_BATCH = 256  # rows
_BUFFER = 2**20  # bytes. Without one, a row group is read whole, and that may be the whole file.


def arrow_rows(path: PathLike) -> Iterator[dict[str, Any]]:
    with _opened(path) as (schema, batches):
        names = [name for name in schema.names if not name.startswith("__index_level_")]
        for batch in batches:
            for start in range(0, len(batch), _BATCH):
                yield from batch.select(names).slice(start, _BATCH).to_pylist()


def arrow_features(path: PathLike) -> dict[str, Any]:
    """Hugging Face's description of the columns, if its library wrote the file."""
    with _opened(path) as (schema, _):
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features") or {}


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[tuple[Any, Any]]:
    import pyarrow as pa
    import pyarrow.parquet

    with open_bytes(path) as file:
        magic = file.read(4)
        file.seek(0)
        try:
            if magic == b"PAR1":
                table = pa.parquet.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
                yield table.schema_arrow, table.iter_batches(_BATCH, use_threads=False)
            elif magic == b"ARRO":
                table = pa.ipc.open_file(file)
                yield table.schema, map(table.get_batch, range(table.num_record_batches))
            else:
                yield (stream := pa.ipc.open_stream(file)).schema, stream
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"{path} is no whole Parquet or Arrow file ({first_line(error)}). Fetch it again: "
                "a clone without Git LFS holds only a pointer to it."
            ) from None
