"""Tokenizers from and to the files that Transformers keeps them in."""

import importlib
import json
from collections.abc import Callable
from typing import Any

import tokenizers
from etils import epath
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from attn_jax.data import Tokenizer, load_tokenizer
from attn_jax.data.tokenizers.hugging_face import ROLES, JsonTokenizer
from attn_jax.data.tokenizers.sentence_piece import SPACE, MarianTokenizer, SentencePieceTokenizer
from attn_jax.errors import UserError
from attn_jax.pretrained.families.family import Json

# Transformers rebuilds these with a step that some of their `tokenizer.json` files lack.
_SPLIT_AT_SPACES = ("T5Tokenizer", "T5TokenizerFast")


def read_tokenizer(fetch: Callable[[str], epath.Path | None], settings: Json) -> Tokenizer:
    if (path := fetch("tokenizer.json")) is not None:
        tokenizer = load_tokenizer(path)
        words_first = settings.get("tokenizer_class") in _SPLIT_AT_SPACES
        return _splitting_at_spaces(tokenizer) if words_first else tokenizer
    if (path := fetch("source.spm")) is not None and fetch("target.spm") and fetch("vocab.json"):
        return load_tokenizer(path.parent)
    built: Any
    if (path := fetch("vocab.txt")) is not None:
        built = tokenizers.BertWordPieceTokenizer(
            str(path),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
    elif (merges := fetch("merges.txt")) is not None and (path := fetch("vocab.json")) is not None:
        built = tokenizers.ByteLevelBPETokenizer(
            str(path), str(merges), settings.get("add_prefix_space", False)
        )
        built.add_special_tokens([names[0] for names in ROLES.values()])
        end, start = ((name, built.token_to_id(name)) for name in ("</s>", "<s>"))
        built.post_processor = processors.RobertaProcessing(end, start)
    elif (path := fetch("spiece.model")) is not None:
        return load_tokenizer(path)
    else:
        raise UserError("It has no tokenizer. Put its tokenizer.json beside config.json.")
    return JsonTokenizer(built.to_str().encode())


def _splitting_at_spaces(tokenizer: Tokenizer) -> Tokenizer:
    """So that a space before a special token, or at the end, is no token of its own."""
    built = tokenizers.Tokenizer.from_buffer(tokenizer.files[JsonTokenizer.FILE])
    built.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE)]
    )
    return JsonTokenizer(built.to_str().encode())


def tokenizer_files(
    tokenizer: Tokenizer, *, seq2seq: bool, typed: bool, limit: int
) -> tuple[dict[str, bytes], int]:
    """The files for `AutoTokenizer`, and the id that it will pad with."""
    settings: Json = {"model_max_length": limit, "clean_up_tokenization_spaces": False}
    files = tokenizer.files
    if isinstance(tokenizer, SentencePieceTokenizer):
        tokenizer = JsonTokenizer(_as_json(tokenizer, seq2seq).to_str().encode())
        files = tokenizer.files
    if isinstance(tokenizer, MarianTokenizer):
        settings["tokenizer_class"], pad = "MarianTokenizer", tokenizer.start
    else:
        assert isinstance(tokenizer, JsonTokenizer)
        roles = {"pad": tokenizer.end} | tokenizer.roles
        settings |= {f"{role}_token": tokenizer.pieces([token])[0] for role, token in roles.items()}
        settings["tokenizer_class"], pad = "PreTrainedTokenizerFast", roles["pad"]
        settings["model_input_names"] = ["input_ids", *["token_type_ids"] * typed, "attention_mask"]
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}, pad


def _as_json(tokenizer: SentencePieceTokenizer, seq2seq: bool) -> tokenizers.Tokenizer:
    schema = importlib.import_module("sentencepiece.sentencepiece_model_pb2")  # slow to import
    proto = schema.ModelProto.FromString(tokenizer.files[tokenizer.FILE])
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    ids, fallback = {piece: token for token, (piece, _) in enumerate(pieces)}, trainer.byte_fallback
    if trainer.model_type == trainer.UNIGRAM:
        model: Any = models.Unigram(pieces, tokenizer.processor.unk_id(), fallback)
    elif trainer.model_type in (trainer.BPE, trainer.CHAR):
        # SentencePiece merges whichever neighbours make the best-scoring piece.
        normal = [
            p.piece for p in sorted(proto.pieces, key=lambda p: -p.score) if p.type == p.NORMAL
        ]
        splits = ((piece[:cut], piece[cut:]) for piece in normal for cut in range(1, len(piece)))
        merges = [pair for pair in splits if pair[0] in ids and pair[1] in ids]
        unknown = pieces[tokenizer.processor.unk_id()][0]
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=fallback)
    else:
        raise UserError("Transformers has no tokenizer for a SentencePiece vocabulary of words.")

    built = tokenizers.Tokenizer(model)
    steps: list[Any] = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(" +"), " ")]
    built.normalizer = normalizers.Sequence(steps)
    built.pre_tokenizer = pre_tokenizers.Metaspace(
        SPACE, "first" if spec.add_dummy_prefix else "never", False
    )
    built.decoder = decoders.Sequence(
        [
            decoders.Replace(SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", int(spec.add_dummy_prefix), 0),
        ]
    )
    special = [(pieces[token][0], token) for token in sorted(tokenizer.special)]
    built.add_special_tokens(
        [
            tokenizers.AddedToken(name, lstrip=token == tokenizer.mask, normalized=False)
            for name, token in special
        ]
    )
    before, between, after = map(
        tokenizer.pieces, tokenizer.translation_frame if seq2seq else tokenizer.encoder_frame
    )
    built.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *between, "$B:1", *(f"{name}:1" for name in after)],
        special_tokens=special,
    )
    return built
