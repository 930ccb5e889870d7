"""A `tokenizer.json`, through Hugging Face's `tokenizers` library."""

import functools
from collections.abc import Sequence

import tokenizers

from attn_jax.data.tokenizers.base import Frame, Tokenizer
from attn_jax.errors import UserError

ROLES = {
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
    "bos": ("<s>", "[CLS]"),
    "eos": ("</s>", "[SEP]", "<|endoftext|>"),
    "mask": ("<mask>", "[MASK]"),
}


class JsonTokenizer(Tokenizer):
    FILE = "tokenizer.json"

    def __init__(self, content: bytes) -> None:
        self.files = {self.FILE: content}
        self._plain = self._build(markers=False)
        self.size = self._plain.get_vocab_size()
        self.roles = {
            role: token
            for role, names in ROLES.items()
            for token in map(self._plain.token_to_id, reversed(names))
            if token is not None
        }
        added = self._plain.get_added_tokens_decoder()
        self.special = frozenset({t for t in added if added[t].special} | {*self.roles.values()})
        frame = self._frame()
        if not frame.after and "eos" not in self.roles:
            raise UserError(f"This tokenizer has no end token. Add one of {ROLES['eos']}.")
        self.end = frame.after[-1] if frame.after else self.roles["eos"]
        self.start = self.roles.get("bos", self.roles.get("pad", self.end))
        self.mask = self.roles.get("mask")
        self.encoder_frame = (
            frame if frame.after else Frame((self.start,), (self.end,), (self.end,))
        )
        self.translation_frame = frame._replace(after=frame.after or (self.end,))

    def encode(self, texts: Sequence[str], *, target: bool = False) -> list[list[int]]:
        encoded = [e.ids for e in self._plain.encode_batch_fast(texts, add_special_tokens=False)]
        # A unigram vocabulary, as T5's, lists its special tokens among the pieces that it matches.
        markers = self.special - {self.roles.get("unk")}
        return [ids if markers.isdisjoint(ids) else self._spelled(ids, markers) for ids in encoded]

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        return [e.ids for e in self._marked.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._plain.decode([int(token) for token in ids if token not in self.special])

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._plain.id_to_token(int(token)) or f"<{token}>" for token in ids]

    @functools.cached_property
    def _marked(self) -> tokenizers.Tokenizer:
        return self._build(markers=True)

    def _build(self, *, markers: bool) -> tokenizers.Tokenizer:
        built = tokenizers.Tokenizer.from_buffer(self.files[self.FILE])
        built.no_padding()
        built.no_truncation()
        built.encode_special_tokens = not markers
        return built

    def _spelled(self, ids: list[int], markers: frozenset[int]) -> list[int]:
        spelled = []
        for token in ids:
            letters = self.pieces([token])[0] if token in markers else ""
            spelled += [p.id for c in letters for p in self._plain.model.tokenize(c)] or [token]
        return spelled

    def _frame(self) -> Frame:
        """Read from how the tokenizer itself frames a pair."""
        pair = self._plain.encode("a", "a")
        parts: list[list[int]] = [[], [], []]
        part = 0
        for token, added, text in zip(
            pair.ids, pair.special_tokens_mask, pair.sequence_ids, strict=True
        ):
            if added:
                parts[part].append(token)
            else:
                part = 1 + (text or 0)
        return Frame(*map(tuple, parts))
