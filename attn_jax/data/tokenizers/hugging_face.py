"""A `tokenizer.json`, through Hugging Face's `tokenizers` library."""

import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import tokenizers

from attn_jax.data.tokenizers.base import Frame, Tokenizer
from attn_jax.errors import UserError

ROLES = {
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
    "bos": ("<s>", "[CLS]", "<|begin_of_text|>"),
    "eos": ("</s>", "[SEP]", "<|endoftext|>", "<|end_of_text|>"),
    "mask": ("<mask>", "[MASK]"),
}
_KEPT_SETTINGS = re.compile(
    r"(?!add_)\w+_token|(additional|extra)_special_tokens|chat_template|(padding|truncation)_side"
)
# pip picks 1.x for a plain install, and 0.x beside Transformers. Their interfaces differ.
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")


class JsonTokenizer(Tokenizer):
    """`settings` is a `tokenizer_config.json`, which names special tokens and goes on to exports."""

    FILE, SETTINGS = "tokenizer.json", "tokenizer_config.json"

    def __init__(self, content: bytes, settings: bytes | None = b"{}") -> None:
        """Runs that were stored without `settings` pass None, and keep the frame that they learned."""
        self.files = {self.FILE: content}
        self.settings = kept_settings(json.loads(settings or b"{}"))
        if settings:
            self.files[self.SETTINGS] = json.dumps(self.settings, indent=2).encode()
        self._engine = self._build()
        self.size = self._engine.get_vocab_size()
        self.roles = {
            role: token
            for role, names in ROLES.items()
            for name in (*reversed(names), self.settings.get(f"{role}_token"))
            if name and (token := self._engine.token_to_id(name)) is not None
        }
        found = {byte: self._engine.token_to_id(f"<0x{byte:02X}>") for byte in range(256)}
        self._byte_tokens = {byte: token for byte, token in found.items() if token is not None}
        self._bytes = {token: byte for byte, token in self._byte_tokens.items()}
        added = self._engine.added_tokens if _COMPILES else self._engine.get_added_tokens_decoder()
        self.special = frozenset({t for t in added if added[t].special} | {*self.roles.values()})
        frame = self._frame(("a", "a"))
        if settings:  # a template for one text may have none for a pair beside it
            single = self._frame("a")
            same = (frame.before, frame.after) == (single.before, single.after)
            frame = frame if same else single._replace(between=frame.between or single.after)
        if not frame.after and "eos" not in self.roles:
            raise UserError(
                f"This tokenizer has no end token. Name one as eos_token in a {self.SETTINGS} beside it."
            )
        self.end = frame.after[-1] if frame.after else self.roles["eos"]
        self.start = self.roles.get("bos", self.roles.get("pad", self.end))
        self.mask, self.unknown = self.roles.get("mask"), self.roles.get("unk", self.end)
        self.encoder_frame = (
            frame if frame.after else Frame((self.start,), (self.end,), (self.end,))
        )
        self.translation_frame = frame._replace(after=frame.after or (self.end,))

    def encode(self, texts: Sequence[str], *, target: bool = False) -> list[list[int]]:
        encoded = self._encode(texts, special=False)
        # A unigram vocabulary, as T5's, lists its special tokens among the pieces that it matches.
        markers = self.special - {self.roles.get("unk")}
        return [ids if markers.isdisjoint(ids) else self._spelled(ids, markers) for ids in encoded]

    def encode_prompts(self, texts: Sequence[str], *, target: bool = False) -> list[list[int]]:
        return self._encode(texts, special=True)

    def decode(self, ids: Sequence[int]) -> str:
        return self.decode_special([token for token in ids if token not in self.special])

    def decode_special(self, ids: Sequence[int]) -> str:
        # One stray byte would make the library give up on all the bytes beside it.
        mended = list[int]()
        for as_bytes, run in itertools.groupby(map(int, ids), self._bytes.__contains__):
            if as_bytes:
                text = bytes(map(self._bytes.__getitem__, run)).decode(errors="replace")
                mended += [self._byte_tokens[b] for b in text.encode() if b in self._byte_tokens]
            else:
                mended += run
        return self._engine.decode(mended, skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._engine.id_to_token(int(token)) or f"<{token}>" for token in ids]

    def _build(self) -> Any:
        text = self.files[self.FILE].decode()
        try:
            built: Any = tokenizers.Tokenizer.from_str(text)
        except Exception:  # `tokenizers` raises plain Exceptions
            if not _COMPILES and json.loads(text).get("version", "1.0") != "1.0":
                raise UserError("It needs a newer library: pip install -U tokenizers.") from None
            raise
        if _COMPILES:
            built.padding = built.truncation = None
            return built.compile()
        built.no_padding()
        built.no_truncation()
        built.encode_special_tokens = True
        return built

    @functools.cached_property
    def _matching_special(self) -> Any:
        """Before 1.0 that is a setting of the object, so there are two."""
        built = self._build()
        built.encode_special_tokens = False
        return built

    def _encode(self, texts: Sequence[str], *, special: bool) -> list[list[int]]:
        if _COMPILES:
            encode = functools.partial(self._engine.encode_batch, encode_special_tokens=not special)
        else:
            encode = (self._matching_special if special else self._engine).encode_batch_fast
        return [each.ids for each in encode(list(texts), add_special_tokens=False)]

    def _spelled(self, ids: list[int], markers: frozenset[int]) -> list[int]:
        def letter(text: str) -> list[int]:
            as_bytes = [f"<0x{byte:02X}>" for byte in text.encode()]
            for names in ([text], as_bytes):
                if None not in (found := list(map(self._engine.token_to_id, names))):
                    return found
            return [self.roles["unk"]] if "unk" in self.roles else []

        spelled = []
        for token in ids:
            letters = self.pieces([token])[0] if token in markers else ""
            spelled += [part for text in letters for part in letter(text)] or [token]
        return spelled

    def _frame(self, text: str | tuple[str, str]) -> Frame:
        """Read from how the tokenizer itself frames this text, or pair."""
        framed, bare = (
            self._engine.encode_batch([text], add_special_tokens=framing)[0].ids
            for framing in (True, False)
        )
        added = [token for token in framed if token not in bare]
        before, after = (
            len(list(itertools.takewhile(added.__contains__, ids))) if bare else 0
            for ids in (framed, framed[::-1])
        )
        end = len(added) - after
        return Frame(tuple(added[:before]), tuple(added[before:end]), tuple(added[end:]))


def kept_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that `tokenizer.json` does not hold already, each token as its text. None is a path."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return value.get("content") or {key: plain(each) for key, each in value.items()}
        return list(map(plain, value)) if isinstance(value, list) else value

    return {
        key: plain(value)
        for key, value in sorted(settings.items())
        if value and _KEPT_SETTINGS.fullmatch(key)
    }
