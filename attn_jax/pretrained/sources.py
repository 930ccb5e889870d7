"""The files of a Hugging Face model, in a folder or on the Hub."""

import json

from etils import epath

from attn_jax.errors import UserError, first_line
from attn_jax.pretrained.families.family import Json


class Source:
    """A folder."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.unknown: list[str] = []
        """Files that it may or may not have, since it could not be asked."""
        self.why_unknown = ""

    def fetch(self, file: str) -> epath.Path | None:
        """One of the model's files, if it has it."""
        path = epath.Path(self.name) / file
        return path if path.exists() else None

    def json(self, file: str) -> Json:
        """Empty where there is no such file."""
        path = self.fetch(file)
        try:
            return {} if path is None else dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{file} is damaged ({error}). Fetch it again.") from None


class Hub(Source):
    """`owner/model`, or `owner/model@revision`."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._repository, _, revision = name.partition("@")
        self._revision, self._fetched = revision or None, dict[str, epath.Path | None]()

    def fetch(self, file: str) -> epath.Path | None:
        if file not in self._fetched:
            self._fetched[file] = self._download(file)
        return self._fetched[file]

    def _download(self, file: str) -> epath.Path | None:
        import huggingface_hub as hub

        place = {"repo_id": self._repository, "filename": file, "revision": self._revision}
        try:
            # One wait for a hub that does not answer is enough.
            return epath.Path(hub.hf_hub_download(**place, local_files_only=bool(self.unknown)))
        except Exception as error:  # of the library, of its HTTP client, or of the disk
            if type(error) is OSError:
                raise
            cause = error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, hub.errors.HFValidationError):
                if status == 404 and file != "config.json":
                    return None
                raise UserError(
                    f"It is no folder, and Hugging Face did not give its {file}: {first_line(cause)}"
                ) from None
            if hub.try_to_load_from_cache(**place) is None:  # the cache remembers absences too
                self.unknown.append(file)
                self.why_unknown = self.why_unknown or first_line(cause)
            return None
