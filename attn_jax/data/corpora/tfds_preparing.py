"""Prepares a TFDS data set without TensorFlow, and shares it through a bucket.

Whatever can be known to fail is tried before the download, which may take hours.
"""

import contextlib
import gzip
import importlib.util
import inspect
import io
import os
import re
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from etils import epath

from attn_jax import notices
from attn_jax.errors import UserError, first_line, is_out_of_memory
from attn_jax.storage import as_path, children, copy_file, replacing, write_whole

INFO = "dataset_info.json"
_OPTIONS = {"file_format": "array_record"}
# To prepare text, TFDS needs TensorFlow only to open files: in these modules, and in a builder's.
_USERS = ("download.downloader", "download.extractor", "shuffle")
_FILES = types.SimpleNamespace(
    GFile=lambda name, mode="r": epath.Path(name).open(mode),
    exists=os.path.exists,
    listdir=os.listdir,
    remove=os.remove,
)
_NEVER_RAISED = type("TensorFlowError", (Exception,), {})
_STAND_IN = types.SimpleNamespace(
    io=types.SimpleNamespace(gfile=_FILES),
    compat=types.SimpleNamespace(as_text=os.fsdecode),
    errors=types.SimpleNamespace(
        UnimplementedError=_NEVER_RAISED, ResourceExhaustedError=_NEVER_RAISED
    ),
)


def make_ready(builder: Any, bucket: str | None) -> bool:
    """Fills the builder's local folder, and the same one in the `bucket`. Says if it had to."""
    local, missing = as_path(builder.data_dir), not builder.is_prepared()
    shared = bucket and as_path(bucket) / os.path.relpath(local, builder.data_dir_root)
    if shared and (shared / INFO).exists():
        if missing:
            notices.say(f"Copying {shared} to {local}.")
            local.parent.mkdir(parents=True, exist_ok=True)
            with replacing(Path(local), shared=True) as draft:
                draft.mkdir()
                _copy(shared, as_path(draft))
        return missing
    if shared:
        write_whole(probe := shared / ".writable", b"")
        probe.unlink()
    if missing:
        _prepare(builder)
    if shared:
        notices.say(f"Copying {local} to {shared}.")
        _copy(local, shared)
    return missing


def _copy(source: epath.Path, target: epath.Path) -> None:
    """The description goes last: it says that the rest is whole."""
    for path in sorted(children(source), key=lambda path: path.name == INFO):
        copy_file(path, target / path.name)


def _prepare(builder: Any) -> None:
    import tensorflow_datasets as tfds

    config = tfds.download.DownloadConfig(try_download_gcs=False)
    _check_manual_files(builder)
    with _without_tensorflow(builder):
        with _explaining(f"{builder.name} cannot be prepared here", "Nothing was downloaded."):
            _rehearse(builder, config)
        notices.say(f"Downloading and preparing {builder.name} in {builder.data_dir}")
        cure = "Finished downloads are kept, so the same command goes on from them."
        with _explaining(f"Could not prepare {builder.name}", cure):
            builder.download_and_prepare(download_config=config, **_OPTIONS)


def _check_manual_files(builder: Any) -> None:
    """WMT's builders miss these only after they have downloaded the other corpora."""
    wmt = sys.modules.get("tensorflow_datasets.translate.wmt")
    if wmt is None or not isinstance(builder, wmt.WmtTranslate):
        return
    language = builder.builder_config.language_pair[0]
    folder = as_path(builder.data_dir_root) / "downloads" / "manual"
    for corpus in (wmt.DATASET_MAP[name] for names in builder.subsets.values() for name in names):
        names = corpus.get_manual_dl_files(language)
        if lacking := [name for name in names if not (folder / name).exists()]:
            raise UserError(
                f"{builder.name} needs files that do not download by themselves. Put "
                f"{', '.join(lacking)} from {corpus.get_url(language)[0]} into {folder}."
            )


@contextlib.contextmanager
def _without_tensorflow(builder: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        own = [sys.modules[cls.__module__] for cls in type(builder).__mro__[:-1]]
        own = [m for m in own if not m.__name__.startswith(("tensorflow_datasets.core", "abc"))]
        source = "\n".join(map(inspect.getsource, own))
        if "beam.Create" in source and not importlib.util.find_spec("apache_beam"):
            raise UserError(f"Preparing {builder.name} needs Beam: pip install apache-beam.")
        if not importlib.util.find_spec("tensorflow"):
            calls = set(re.findall(r"(?m)^[^#`\n]*\btf\.([\w.]+)\(", source))
            if others := calls - {f"io.gfile.{name}" for name in vars(_FILES)}:
                raise UserError(
                    f"Preparing {builder.name} calls tf.{min(others)}. Install TensorFlow for "
                    "this one step: a prepared data set is read without it."
                )
            core = [importlib.import_module(f"tensorflow_datasets.core.{name}") for name in _USERS]
            for module in (*core, *own):
                stack.enter_context(mock.patch.object(module, "tf", _STAND_IN, create=True))
        yield


def _rehearse(builder: Any, config: Any) -> None:
    """Unpacks, writes and reads one record, on the disk that the data set is for."""
    import tensorflow_datasets as tfds

    class Rehearsal(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        name, VERSION = "rehearsal", tfds.core.Version("1.0.0")

        def _info(self) -> Any:
            features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager: Any) -> Any:
            return {"train": self._generate_examples(manager.extract(archive))}

        def _generate_examples(self, path: epath.Path) -> Any:
            yield 0, {"text": path.read_text()}

    os.makedirs(builder.data_dir_root, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=builder.data_dir_root) as folder,
        contextlib.redirect_stdout(io.StringIO()) as unseen,
        contextlib.redirect_stderr(unseen),
    ):
        (archive := Path(folder, "text.gz")).write_bytes(gzip.compress(b"text"))
        rehearsal = Rehearsal(data_dir=folder, **_OPTIONS)
        rehearsal.download_and_prepare(download_config=config)
        rehearsal.as_data_source(split="train")[0]


@contextlib.contextmanager
def _explaining(what: str, cure: str) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its progress
            yield
    except Exception as error:  # TFDS passes on whatever its many layers raise
        if is_out_of_memory(error):
            raise
        raise UserError(f"{what}: {first_line(error)}\n{cure}") from error
