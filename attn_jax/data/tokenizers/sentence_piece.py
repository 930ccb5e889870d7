"""SentencePiece vocabularies: our own, a user's, and Marian's pair of them."""

import functools
import json
import re
from collections.abc import Sequence

import sentencepiece

from attn_jax.data.tokenizers.base import Frame, Tokenizer
from attn_jax.errors import UserError

SPACE = "▁"
MASK = "<mask>"


class SentencePieceTokenizer(Tokenizer):
    """With byte fallback and no normalisation, as ours are trained, every text survives."""

    FILE = "tokenizer.model"

    def __init__(self, model: bytes) -> None:
        self.files = {self.FILE: model}
        self.processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.size, self.end = processor.get_piece_size(), processor.eos_id()
        if self.end < 0:
            raise UserError("This SentencePiece model has no end token. Train it with an eos_id.")
        self.start = processor.bos_id() if processor.bos_id() >= 0 else self.end
        masks = set(map(processor.piece_to_id, (MASK, "[MASK]"))) - {processor.unk_id()}
        self.mask, self.unknown = min(masks, default=None), processor.unk_id()
        controls = processor.is_control(list(range(self.size)))
        self.special = frozenset(
            {token for token, control in enumerate(controls) if control}
            | masks
            | {processor.unk_id()}
        )
        self.unwritable = tuple(sorted(self.special - {self.end}))
        self.encoder_frame = Frame((self.start,), (self.end,), (self.end,))
        self.translation_frame = Frame((), (self.end,), (self.end,))
        self._bytes = [processor.piece_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        self._has_bytes = processor.is_byte(self._bytes[0])
        self._adds_space = processor.normalize("a").startswith(SPACE)
        # A word vocabulary spells out an unknown word together with the mark of its space.
        unknown = processor.encode("a \U0010fffd")
        self._spells_spaces = self._has_bytes and self._bytes[SPACE.encode()[0]] in unknown

    def encode(self, texts: Sequence[str], *, target: bool = False) -> list[list[int]]:
        encoded = self._encode(list(texts))
        if self._has_bytes:
            for index in [index for index, text in enumerate(texts) if SPACE in text]:
                # SentencePiece would read its own mark as a space; bytes keep the two apart.
                head, mark, tail = texts[index].partition(SPACE)
                spelled = ("" if head or not self._adds_space else " ") + mark + tail
                encoded[index] = self._encode([head])[0] + self._spell(spelled)
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        ids = [int(token) for token in ids if token < self.size and token not in self.special]
        if not self._has_bytes:
            return self.processor.decode(ids)
        text = b"".join(self._printed[token] for token in ids).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.processor.id_to_piece(int(token)) for token in ids]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self.processor.encode(texts)  # on all cores
        if self._spells_spaces:
            mark = self._spell(SPACE)
            for ids in encoded:
                for start in reversed([i for i, token in enumerate(ids) if token == mark[0]]):
                    if ids[start : start + len(mark)] == mark:
                        ids[start : start + len(mark)] = self._spell(" ")
        return encoded

    def _spell(self, text: str) -> list[int]:
        return [self._bytes[byte] for byte in text.encode()]

    @functools.cached_property
    def _printed(self) -> list[bytes]:
        pieces = self.processor.id_to_piece(list(range(self.size)))
        printed = [piece.replace(SPACE, " ").encode() for piece in pieces]
        for byte, token in enumerate(self._bytes):
            printed[token] = bytes([byte])
        return printed


class MarianTokenizer(Tokenizer):
    """One SentencePiece model for each language, and one table of ids for both."""

    FILES = ("source.spm", "target.spm", "vocab.json")

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = {name: files[name] for name in self.FILES}
        self._source, self._target = (
            sentencepiece.SentencePieceProcessor(model_proto=files[name]) for name in self.FILES[:2]
        )
        self._ids: dict[str, int] = json.loads(files["vocab.json"])
        self._pieces = {token: piece for piece, token in self._ids.items()}
        self.size, self.mask = max(self._pieces) + 1, None
        self.start, self.end, self.unknown = (self._ids[n] for n in ("<pad>", "</s>", "<unk>"))
        self.special = frozenset({self.start, self.end, self.unknown})
        self.encoder_frame = self.translation_frame = Frame((), (), (self.end,))

    def encode(self, texts: Sequence[str], *, target: bool = False) -> list[list[int]]:
        encoded = []
        for text in texts:
            code = re.match(">>.+?<<", text)  # chooses the language of a multilingual model
            rest = text[code.end() :] if code else text
            pieces = (self._target if target else self._source).encode(rest, out_type=str)
            pieces = [code[0], *pieces] if code else pieces
            encoded.append([self._ids.get(piece, self.unknown) for piece in pieces])
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        pieces = self.pieces([t for t in ids if t in self._pieces and t not in self.special])
        return self._target.decode_pieces(pieces).replace(SPACE, " ").strip() if pieces else ""

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._pieces[int(token)] for token in ids]
