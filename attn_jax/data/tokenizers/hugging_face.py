"""A `tokenizer.json`, through Hugging Face's `tokenizers` library."""

import functools
import itertools
import json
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
# pip picks 1.x for a plain install, and 0.x beside Transformers. Their interfaces differ.
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")


class JsonTokenizer(Tokenizer):
    FILE = "tokenizer.json"

    def __init__(self, content: bytes) -> None:
        self.files = {self.FILE: content}
        self._engine = self._build()
        self.size = self._engine.get_vocab_size()
        self.roles = {
            role: token
            for role, names in ROLES.items()
            for token in map(self._engine.token_to_id, reversed(names))
            if token is not None
        }
        added = self._engine.added_tokens if _COMPILES else self._engine.get_added_tokens_decoder()
        self.special = frozenset({t for t in added if added[t].special} | {*self.roles.values()})
        frame = self._frame()
        if not frame.after and "eos" not in self.roles:
            raise UserError(f"This tokenizer has no end token. Add one of {ROLES['eos']}.")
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
        return self._engine.decode([int(token) for token in ids if token not in self.special])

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

    def _frame(self) -> Frame:
        """Read from how the tokenizer itself frames a pair."""
        framed, bare = (
            self._engine.encode_batch([("a", "a")], add_special_tokens=framing)[0].ids
            for framing in (True, False)
        )
        added = [token for token in framed if token not in bare]
        before, after = (
            len(list(itertools.takewhile(added.__contains__, ids))) if bare else 0
            for ids in (framed, framed[::-1])
        )
        end = len(added) - after
        return Frame(tuple(added[:before]), tuple(added[before:end]), tuple(added[end:]))
