"""The files of a Hugging Face model, in a folder or on the Hub."""

import json
import re

from etils import epath

from attn_jax.errors import UserError, first_line
from attn_jax.pretrained.families.family import Json
from attn_jax.storage import PathLike, as_path

ADAPTER_CONFIG = "adapter_config.json"
# The Hub's oldest models have no owner. These are all that it has of our families.
_HUB_NAME = re.compile(
    r"(\w[\w.-]*/\w[\w.-]*|distilgpt2|gpt2(-medium|-large|-xl)?|t5-(small|base|large|3b|11b)"
    r"|(distil|xlm-)?(ro)?berta?-(base|large)(-(un)?cased|-multilingual|-chinese|-german|-dbmdz"
    r"|-whole-word-masking|-distilled|-finetuned|-squad|-sst-2|-mrpc|-conll0[23]|-english|-dutch"
    r"|-spanish|-mnli|-openai-detector)*)(@[\w./-]+)?",
    re.ASCII,
)
_USUAL_FOLDERS = re.compile(
    r"(my[_-]?|saved[_-]?|trained[_-]?)?(run|out|output|model|checkpoint|ckpt|experiment|exp|export"
    r"|result|log|weight|adapter|artifact|sweep|study|studies|tmp|temp|data|build|work|private)s?\d*",
    re.IGNORECASE,
)


def open_source(name: PathLike) -> "Source":
    """A name that may be a folder's is never sent to the Hub: `runs/secret` is a user's own affair."""
    folder = as_path(name)
    if (folder / "config.json").exists() or (folder / ADAPTER_CONFIG).exists():
        return Source(str(folder))
    if folder.exists():
        raise UserError(
            f"{name} is not a model: it is no folder with a config.toml or config.json."
        )
    if isinstance(name, str) and _HUB_NAME.fullmatch(name):
        owner, slash, _ = name.partition("@")[0].partition("/")
        if not (slash and (as_path(owner).exists() or _USUAL_FOLDERS.fullmatch(owner))):
            return Hub(name)
    hint = " A model on Hugging Face has an owner, as google-t5/t5-small has." * (
        "/" not in str(name)
    )
    raise UserError(f"{name} does not exist: there is no such folder in {folder.parent}.{hint}")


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

    def pinned(self) -> str:
        """Its name at the commit that was last fetched, under which the cache keeps its files."""
        import huggingface_hub as hub

        files = ("config.json", ADAPTER_CONFIG)
        paths = (
            hub.try_to_load_from_cache(self._repository, f, revision=self._revision) for f in files
        )
        path = next((path for path in paths if isinstance(path, str)), "")
        return f"{self._repository}@{epath.Path(path).parent.name}"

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
