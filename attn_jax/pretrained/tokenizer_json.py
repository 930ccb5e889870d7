"""Other vocabularies as a `tokenizer.json`.

These are plain dictionaries in version 1.0 of that format, which Transformers and every release of
`tokenizers` read. From its 1.0 on, the library's own builders write one that Transformers cannot.
"""

import base64
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from attn_jax.data.tokenizers import Frame
from attn_jax.data.tokenizers.sentence_piece import SPACE, SentencePieceTokenizer
from attn_jax.errors import UserError
from attn_jax.pretrained.families.family import Json


def word_piece(words: Sequence[str]) -> Json:
    """BERT's, from the lines of a `vocab.txt`."""
    ids = {word: token for token, word in enumerate(words)}
    start, end = _ids(ids, "[CLS]", "[SEP]")
    return _tokenizer(
        ids,
        [name for name in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if name in ids],
        Frame((start,), (end,), (end,)),
        normalizer=step(
            "BertNormalizer",
            clean_text=True,
            handle_chinese_chars=True,
            strip_accents=None,
            lowercase=True,
        ),
        pre_tokenizer=step("BertPreTokenizer"),
        decoder=step("WordPiece", prefix="##", cleanup=True),
        model=step(
            "WordPiece",
            vocab=ids,
            unk_token="[UNK]",
            continuing_subword_prefix="##",
            max_input_chars_per_word=100,
        ),
    )


def byte_level(ids: Mapping[str, int], merges: Sequence[str]) -> Json:
    """RoBERTa's, BART's and GPT-2's, from a `vocab.json` and the lines of a `merges.txt`."""
    frame = Frame((), (), ())
    if "<s>" in ids or "<|endoftext|>" not in ids:
        start, end = _ids(ids, "<s>", "</s>")
        frame = Frame((start,), (end, end), (end,))
    as_bytes = step("ByteLevel", add_prefix_space=False, trim_offsets=True, use_regex=True)
    pairs = [line.split(" ") for line in merges if line and not line.startswith("#version")]
    return _tokenizer(
        ids,
        [
            name
            for name in ("<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>")
            if name in ids
        ],
        frame,
        normalizer=None,
        pre_tokenizer=as_bytes,
        decoder=dict(as_bytes),
        model=step("BPE", vocab=ids, merges=pairs),
    )


def sentence_piece(tokenizer: SentencePieceTokenizer, frame: Frame) -> Json:
    schema = importlib.import_module("sentencepiece.sentencepiece_model_pb2")  # slow to import
    proto = schema.ModelProto.FromString(tokenizer.files[tokenizer.FILE])
    trainer, spec, unknown = proto.trainer_spec, proto.normalizer_spec, tokenizer.processor.unk_id()
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    ids = {piece: token for token, (piece, _) in enumerate(pieces)}
    if trainer.model_type == trainer.UNIGRAM:
        model = step("Unigram", vocab=pieces, unk_id=unknown)
    elif trainer.model_type in (trainer.BPE, trainer.CHAR):
        # SentencePiece merges whichever neighbours make the best-scoring piece.
        normal = [
            p.piece for p in sorted(proto.pieces, key=lambda p: -p.score) if p.type == p.NORMAL
        ]
        splits = ((piece[:cut], piece[cut:]) for piece in normal for cut in range(1, len(piece)))
        merges = [pair for pair in splits if pair[0] in ids and pair[1] in ids]
        model = step("BPE", vocab=ids, merges=merges, unk_token=pieces[unknown][0], fuse_unk=True)
    else:
        raise UserError("Transformers has no tokenizer for a SentencePiece vocabulary of words.")

    normalizers = []
    if table := spec.precompiled_charsmap:
        normalizers += [step("Precompiled", precompiled_charsmap=base64.b64encode(table).decode())]
    if spec.remove_extra_whitespaces:
        normalizers += [
            step("Strip", strip_left=True, strip_right=True),
            step("Replace", pattern={"Regex": " +"}, content=" "),
        ]
    decoders = [
        step("Replace", pattern={"String": SPACE}, content=" "),
        step("ByteFallback"),
        step("Fuse"),
        step("Strip", content=" ", start=int(spec.add_dummy_prefix), stop=0),
    ]
    built = _tokenizer(
        ids,
        tokenizer.pieces(sorted(tokenizer.special)),
        frame,
        normalizer=step("Sequence", normalizers=normalizers),
        pre_tokenizer=metaspace("first" if spec.add_dummy_prefix else "never", split=False),
        decoder=step("Sequence", decoders=decoders),
        model=model | {"byte_fallback": trainer.byte_fallback},
    )
    for token in built[
        "added_tokens"
    ]:  # a sentinel, like a mask, stands for the space before it too
        token["lstrip"] |= token["id"] in tokenizer.sentinels
    return built


def step(kind: str, **settings: Any) -> Json:
    return {"type": kind, **settings}


def metaspace(prepend: str, *, split: bool) -> Json:
    return step("Metaspace", replacement=SPACE, prepend_scheme=prepend, split=split)


def added_token(content: str, token: int, *, special: bool) -> Json:
    return {
        "id": token,
        "content": content,
        "single_word": False,
        "lstrip": content in ("<mask>", "[MASK]"),  # a mask stands for the space before it too
        "rstrip": False,
        "normalized": not special,
        "special": special,
    }


def _ids(ids: Mapping[str, int], *names: str) -> list[int]:
    if lacking := [name for name in names if name not in ids]:
        raise UserError(f"Its vocabulary lacks {lacking[0]}. Put its tokenizer.json beside it.")
    return [ids[name] for name in names]


def template(names: Mapping[int, str], frame: Frame) -> Json:
    """The step that frames a text. `names` has those of the special tokens."""

    def marks(tokens: Sequence[int], text: int) -> list[Json]:
        return [{"SpecialToken": {"id": names[token], "type_id": text}} for token in tokens]

    first, second = ({"Sequence": {"id": name, "type_id": n}} for n, name in enumerate("AB"))
    start = [*marks(frame.before, 0), first]
    return step(
        "TemplateProcessing",
        single=[*start, *marks(frame.after, 0)],
        pair=[*start, *marks(frame.between, 0), second, *marks(frame.after, 1)],
        special_tokens={n: {"id": n, "ids": [token], "tokens": [n]} for token, n in names.items()},
    )


def _tokenizer(ids: Mapping[str, int], special: Sequence[str], frame: Frame, **steps: Any) -> Json:
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [added_token(name, ids[name], special=True) for name in special],
        "post_processor": template({ids[name]: name for name in special}, frame),
        **steps,
    }
