"""Opens a tokenizer of any kind."""

from attn_jax.data.tokenizers.base import Tokenizer
from attn_jax.data.tokenizers.hugging_face import JsonTokenizer
from attn_jax.data.tokenizers.sentence_piece import (
    M2MTokenizer,
    MarianTokenizer,
    SentencePieceTokenizer,
)
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path


def load_tokenizer(path: PathLike) -> Tokenizer:
    """A SentencePiece model, a `tokenizer.json`, a folder with one, or a run folder's."""
    place = as_path(path)
    if not place.exists():
        raise UserError(f"The tokenizer {path} does not exist.")
    is_stored = place.is_dir() and (place / "tokenizer").is_dir()
    if place.is_dir():
        place = place / "tokenizer" if is_stored else place
        choices = [
            MarianTokenizer.FILES,
            (JsonTokenizer.FILE,),
            (SentencePieceTokenizer.FILE,),
            M2MTokenizer.FILES,
        ]
        names = next((names for names in choices if all((place / n).exists() for n in names)), None)
        if names is None:
            raise UserError(f"{path} holds no tokenizer.model and no tokenizer.json.")
        files = {name: (place / name).read_bytes() for name in names}
    else:
        files, place = {place.name: place.read_bytes()}, place.parent
    try:
        if len(files) > 1:
            return (M2MTokenizer if len(files) == 2 else MarianTokenizer)(files)
        (content,) = files.values()
        text = content.removeprefix(b"\xef\xbb\xbf")
        if text.lstrip()[:1] != b"{":
            return SentencePieceTokenizer(content)
        if JsonTokenizer.FILE in files and (settings := place / JsonTokenizer.SETTINGS).exists():
            return JsonTokenizer(text, settings.read_bytes())
        return JsonTokenizer(text, None) if is_stored else JsonTokenizer(text)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except Exception as error:  # `tokenizers` raises plain Exceptions
        raise UserError(
            f"{path} is damaged, or neither a SentencePiece model nor a tokenizer.json: {error}"
        ) from None
