"""Tokenizers from and to the files that Transformers keeps them in."""

import json
from collections.abc import Iterator
from typing import Any

from attn_jax.data import Tokenizer
from attn_jax.data.examples.directions import Tags, own_tags
from attn_jax.data.files.text import read_lines
from attn_jax.data.tokenizers import Frame, load_tokenizer
from attn_jax.data.tokenizers.hugging_face import JsonTokenizer
from attn_jax.data.tokenizers.sentence_piece import (
    M2MTokenizer,
    MarianTokenizer,
    SentencePieceTokenizer,
)
from attn_jax.errors import UserError
from attn_jax.pretrained import tokenizer_json
from attn_jax.pretrained.families.family import Json
from attn_jax.pretrained.sources import Source
from attn_jax.pretrained.tokenizer_json import step

# These classes take a `tokenizer.json` as it is. The others rebuild it from their settings.
_GENERIC = ("PreTrainedTokenizerFast", "TokenizersBackend")
_T5 = ("T5Tokenizer", "T5TokenizerFast", "MT5Tokenizer", "MT5TokenizerFast")
_NLLB = "NllbTokenizer"
_SPLIT_AT_SPACES = (*_T5, "XLMRobertaTokenizer", "XLMRobertaTokenizerFast")
# What a class of Transformers takes for granted, and our own guesses would not find.
_USUAL_TOKENS = {
    "GPT2Tokenizer": {f"{role}_token": "<|endoftext|>" for role in ("bos", "eos", "unk")}
}
# For a step of a tokenizer: the key of `tokenizer_config.json` behind each of its settings.
_SETTINGS = {
    "BertNormalizer": {
        "lowercase": "do_lower_case",
        "strip_accents": "strip_accents",
        "handle_chinese_chars": "tokenize_chinese_chars",
    },
    "ByteLevel": {"add_prefix_space": "add_prefix_space"},
}


def read_tokenizer(source: Source, settings: Json, vocab_size: int) -> Tokenizer:
    """As `AutoTokenizer` would, given the `settings` in `tokenizer_config.json`."""
    if not settings.get("added_tokens_decoder"):  # from before that held everything
        settings = settings | source.json("special_tokens_map.json")
    # Text that spells a token for which the model has no embedding can only be read as text.
    added = [token for token in _added_tokens(source, settings) if token["id"] < vocab_size]
    found = _vocabulary(source, settings, added)
    if isinstance(found, Tokenizer):
        if lost := [token["content"] for token in added if token["id"] >= found.size]:
            raise UserError(
                f"Its tokenizer has added tokens, such as {lost[0]}, which a Marian or M2M-100 "
                "vocabulary cannot have here. Take them out of its tokenizer's files."
            )
        return found
    if found.get("version", "1.0") == "1.0":  # the only one that Transformers writes
        _follow_settings(found, settings)
        present = {token["content"] for token in found.setdefault("added_tokens", [])}
        found["added_tokens"] += [token for token in added if token["content"] not in present]
        if str(settings.get("tokenizer_class")).startswith(_NLLB):
            _frame_without_language(found, settings)
    try:
        usual = _USUAL_TOKENS.get(str(settings.get("tokenizer_class")).removesuffix("Fast"), {})
        return JsonTokenizer(_dumped(found), _dumped(usual | settings))
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises plain Exceptions
        raise UserError(f"The tokenizers library cannot read its tokenizer: {error}") from None


def _vocabulary(source: Source, settings: Json, added: list[Json]) -> Json | Tokenizer:
    """A `tokenizer.json`, or a tokenizer that needs none."""
    if settings.get("tokenizer_class") == "M2M100Tokenizer":
        if (codes := settings.get("language_codes", "m2m100")) != "m2m100":
            raise UserError(f"Its tokenizer has language_codes={codes}; only m2m100 is supported.")
        if (
            len(
                files := {
                    n: path.read_bytes() for n in M2MTokenizer.FILES if (path := source.fetch(n))
                }
            )
            == 2
        ):
            return M2MTokenizer(files)
    if source.fetch("tokenizer.json"):
        return source.json("tokenizer.json")
    if (path := source.fetch("source.spm")) and all(map(source.fetch, MarianTokenizer.FILES)):
        return load_tokenizer(path.parent)
    if path := source.fetch("vocab.txt"):
        return tokenizer_json.word_piece(list(read_lines(path)))
    if (path := source.fetch("merges.txt")) and source.fetch("vocab.json"):
        return tokenizer_json.byte_level(source.json("vocab.json"), list(read_lines(path)))
    if not (path := source.fetch("spiece.model")):
        raise UserError("It has no tokenizer. Put its tokenizer.json beside config.json.")
    tokenizer = load_tokenizer(path)
    sentinels = settings.get("extra_ids", 100) if settings.get("tokenizer_class") in _T5 else 0
    if not isinstance(tokenizer, SentencePieceTokenizer) or not (
        sentinels or any(token["id"] >= tokenizer.size for token in added)
    ):
        return tokenizer
    built = tokenizer_json.sentence_piece(tokenizer, tokenizer.translation_frame)
    names = [f"<extra_id_{number}>" for number in reversed(range(sentinels))]
    built["added_tokens"] += [
        tokenizer_json.added_token(name, token, special=True)
        for token, name in enumerate(names, tokenizer.size)
        if tokenizer.processor.piece_to_id(names[0]) == tokenizer.processor.unk_id()
    ]
    return built


def _frame_without_language(built: Json, settings: Json) -> None:
    """NLLB's file frames every text with the language that it was last set to."""
    if settings.get("legacy_behaviour"):
        raise UserError(
            "Its tokenizer has legacy_behaviour, which puts a language's tag after the text. If the "
            "model was trained as NLLB was, set that to false in its tokenizer_config.json."
        )
    for token in built["added_tokens"]:
        if token["content"] == "</s>":
            frame = Frame((), (), (token["id"],))
            built["post_processor"] = tokenizer_json.template({token["id"]: "</s>"}, frame)


def _follow_settings(built: Json, settings: Json) -> None:
    if settings.get("tokenizer_class") in _SPLIT_AT_SPACES:
        # So that a space before a special token, or at the end, is no token of its own.
        steps = [step("WhitespaceSplit"), tokenizer_json.metaspace("always", split=True)]
        built["pre_tokenizer"] = step("Sequence", pretokenizers=steps)
    elif settings.get("tokenizer_class") not in _GENERIC:
        for each in _steps([built.get("normalizer"), built.get("pre_tokenizer")]):
            keys = _SETTINGS.get(each.get("type", ""), {})
            each |= {name: settings[key] for name, key in keys.items() if key in settings}


def _steps(parts: list[Any]) -> Iterator[Json]:
    for part in filter(None, parts):
        yield part
        yield from _steps(part.get("normalizers") or part.get("pretokenizers") or [])


def _added_tokens(source: Source, settings: Json) -> list[Json]:
    """Those that are listed outside the vocabulary, in the order of their ids."""
    try:
        if listed := settings.get("added_tokens_decoder"):
            tokens = [
                tokenizer_json.added_token(token["content"], int(number), special=False) | token
                for number, token in listed.items()
            ]
        elif listed := source.json("added_tokens.json"):
            special = {
                each["content"] if isinstance(each, dict) and "content" in each else str(each)
                for key, value in settings.items()
                if key.endswith(("_token", "special_tokens"))
                for each in (value if isinstance(value, list) else [value])
            }
            tokens = [
                tokenizer_json.added_token(name, int(number), special=name in special)
                for name, number in listed.items()
            ]
        else:
            tokens = []
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError("Its list of added tokens is damaged. Fetch it again.") from None
    return sorted(tokens, key=lambda token: token["id"])


def tokenizer_files(
    tokenizer: Tokenizer, frame: Frame, *, typed: bool, limit: int, tags: Tags
) -> tuple[dict[str, bytes], int]:
    """The files for an `AutoTokenizer` that puts this frame around a text, and the id that it pads with."""
    settings: Json = {"model_max_length": limit, "clean_up_tokenization_spaces": False}
    if languages := {token: code for code, token in own_tags(tokenizer).items()}:
        settings |= {
            key: languages[tag[0]]
            for key, tag in zip(("src_lang", "tgt_lang"), tags, strict=True)
            if tag
        }
    if isinstance(tokenizer, SentencePieceTokenizer):
        tokenizer = JsonTokenizer(_dumped(tokenizer_json.sentence_piece(tokenizer, frame)))
    if isinstance(tokenizer, MarianTokenizer):
        settings["tokenizer_class"] = "M2M100Tokenizer" if languages else "MarianTokenizer"
        files, pad = tokenizer.files, tokenizer.start
    else:
        assert isinstance(tokenizer, JsonTokenizer)
        roles, files = {"pad": tokenizer.end} | tokenizer.roles, tokenizer.files
        settings |= {f"{role}_token": tokenizer.pieces([token])[0] for role, token in roles.items()}
        if frame.before and frame.after:
            marks = tokenizer.pieces([frame.before[0], frame.after[-1]])
            settings |= {"cls_token": marks[0], "sep_token": marks[1]}
        settings |= tokenizer.settings
        settings["tokenizer_class"], pad = (
            _NLLB if languages else "PreTrainedTokenizerFast",
            roles["pad"],
        )
        settings["model_input_names"] = ["input_ids", *["token_type_ids"] * typed, "attention_mask"]
        if languages:
            settings.pop("additional_special_tokens", None)
            settings["extra_special_tokens"] = list(languages.values())
        if frame not in (tokenizer.encoder_frame, tokenizer.translation_frame):  # a prompt's, say
            used = [*frame.before, *frame.between, *frame.after]
            names = dict(zip(used, tokenizer.pieces(used), strict=True))
            framing = {"post_processor": tokenizer_json.template(names, frame)}
            files = {tokenizer.FILE: _dumped(json.loads(files[tokenizer.FILE]) | framing)}
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}, pad


def _dumped(built: Json) -> bytes:
    return json.dumps(built, ensure_ascii=False, separators=(",", ":")).encode()
