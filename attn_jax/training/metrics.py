"""`metrics.jsonl`, and the same numbers as TensorBoard events."""

import json
import time

from etils import epath

from attn_jax import notices
from attn_jax.metrics_file import Line, read_metrics
from attn_jax.storage import is_remote, is_storage_failure, write_whole
from attn_jax.training import events

_REMOTE_SECONDS = 60  # between uploads; Cloud Storage limits how often one object is replaced


class MetricsLog:
    """Goes on from `step`: lines of later steps, which the run will now repeat, are dropped."""

    def __init__(self, folder: epath.Path, step: int) -> None:
        self._paths = folder / "metrics.jsonl", folder / "tensorboard" / "events.out.tfevents.0.run"
        self._contents = bytearray(), bytearray(events.HEADER)
        self._remote, self._uploaded = is_remote(folder), time.monotonic()
        for line in read_metrics(folder):
            if line["step"] <= step:
                self._add(line)
        self._write_all()

    def write(self, line: Line) -> None:
        additions = self._add(line)
        if not self._remote:
            for path, addition in zip(self._paths, additions, strict=True):
                with open(path, "ab") as file:
                    file.write(addition)
        elif time.monotonic() - self._uploaded > _REMOTE_SECONDS:
            self.flush()

    def flush(self) -> None:
        """An object store cannot append, so there the files are replaced."""
        try:
            if self._remote:
                self._write_all()
        except Exception as error:  # the checkpoint that follows matters more than the log
            if not is_storage_failure(error):
                raise
            notices.say(f"The log could not be uploaded this time: {error}")

    def _write_all(self) -> None:
        self._uploaded = time.monotonic()
        for path, content in zip(self._paths, self._contents, strict=True):
            write_whole(path, bytes(content))

    def _add(self, line: Line) -> tuple[bytes, bytes]:
        additions = (json.dumps(line) + "\n").encode(), events.scalars(line)
        for content, addition in zip(self._contents, additions, strict=True):
            content.extend(addition)
        return additions
