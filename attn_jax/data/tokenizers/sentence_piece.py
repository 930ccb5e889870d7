"""SentencePiece vocabularies: our own, a user's, and Marian's and M2M-100's with their own ids."""

import functools
import itertools
import json
import re
from collections.abc import Sequence

import sentencepiece

from attn_jax.data.tokenizers.base import Frame, Tokenizer
from attn_jax.errors import UserError

SPACE = "▁"
MASK = "<mask>"
# In the order of their ids, which no file of that model lists.
_M2M_LANGUAGES = (
    "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl "
    "gu ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn "
    "mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn "
    "tr uk ur uz vi wo xh yi yo zh zu "
)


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
        self.unwritable = tuple(sorted(self.special - {self.end, *self.sentinels}))
        self.encoder_frame = Frame((self.start,), (self.end,), (self.end,))
        self.translation_frame = Frame((), (self.end,), (self.end,))
        self._bytes = [processor.piece_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        self._has_bytes = processor.is_byte(self._bytes[0])
        self._adds_space = processor.normalize("a").startswith(SPACE)
        # A word vocabulary spells out an unknown word together with the mark of its space.
        unknown = processor.encode("a \U0010fffd")
        self._spells_spaces = self._has_bytes and self._bytes[SPACE.encode()[0]] in unknown

    @property
    def before_prompt(self) -> tuple[int, ...]:
        return (self.start,)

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
        return self.decode_special(ids) if self._has_bytes else self.processor.decode(ids)

    def decode_special(self, ids: Sequence[int]) -> str:
        text = b"".join(self._printed[t] for t in ids if t < self.size).decode(errors="replace")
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
        for byte, token in enumerate(self._bytes if self._has_bytes else ()):
            printed[token] = bytes([byte])
        return printed


class MarianTokenizer(Tokenizer):
    """One SentencePiece model for each language, and one table of ids for both."""

    FILES: tuple[str, ...] = ("source.spm", "target.spm", "vocab.json")
    _LANGUAGES: Sequence[str] = ()

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = {name: files[name] for name in self.FILES}
        self._source, self._target = (
            sentencepiece.SentencePieceProcessor(model_proto=files[self.FILES[n]]) for n in (0, -2)
        )
        self.ids = json.loads(files["vocab.json"])
        languages = dict(zip(self._LANGUAGES, itertools.count(len(self.ids))))
        self.ids |= languages
        self._pieces = {token: piece for piece, token in self.ids.items()}
        self.size, self.mask = max(self._pieces) + 1, None
        self.start, self.end, self.unknown = (self.ids[n] for n in ("<pad>", "</s>", "<unk>"))
        self.special = frozenset({self.start, self.end, self.unknown, *languages.values()})
        self.encoder_frame = self.translation_frame = Frame((), (), (self.end,))

    def encode(self, texts: Sequence[str], *, target: bool = False) -> list[list[int]]:
        encoded = []
        for text in texts:
            code = re.match(">>.+?<<", text)  # chooses the language of a multilingual model
            rest = text[code.end() :] if code else text
            pieces = (self._target if target else self._source).encode(rest, out_type=str)
            pieces = [code[0], *pieces] if code else pieces
            encoded.append([self.ids.get(piece, self.unknown) for piece in pieces])
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        pieces = self.pieces([t for t in ids if t in self._pieces and t not in self.special])
        return self._target.decode_pieces(pieces).replace(SPACE, " ").strip() if pieces else ""

    def decode_special(self, ids: Sequence[int]) -> str:
        runs = itertools.groupby(ids, self.special.__contains__)
        return "".join(
            " ".join([*self.pieces([*run]), ""]) if special else self.decode([*run])
            for special, run in runs
        ).strip()

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._pieces.get(int(token), f"<{token}>") for token in ids]


class M2MTokenizer(MarianTokenizer):
    """One SentencePiece model, and a table of ids that a token for each language follows."""

    FILES = ("sentencepiece.bpe.model", "vocab.json")
    _LANGUAGES = tuple(f"__{code}__" for code in _M2M_LANGUAGES.split())

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        self.special |= {self.ids["<s>"]}

    def encode(self, texts: Sequence[str], *, target: bool = False) -> list[list[int]]:
        encoded = self._source.encode(list(texts), out_type=str)
        return [[self.ids.get(piece, self.unknown) for piece in pieces] for pieces in encoded]
