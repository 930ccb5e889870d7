"""Between Hugging Face's `config.json` and `generation_config.json`, and our config."""

import dataclasses
import json
import warnings

from attn_jax.config import DataConfig, DecodeConfig, ModelConfig
from attn_jax.data import Tokenizer
from attn_jax.errors import UserError
from attn_jax.pretrained.families import FAMILIES
from attn_jax.pretrained.families.family import Family, Json

_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}
# Each with the values at which it does nothing.
_UNSUPPORTED: dict[str, tuple] = {
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "num_beam_groups": (1,),
    "begin_suppress_tokens": ([],),
    "sequence_bias": ([],),
    "exponential_decay_length_penalty": (),
    "penalty_alpha": (0,),
    "force_words_ids": ([],),
    "guidance_scale": (1,),
}
_UNSUPPORTED_IN_SAMPLING: dict[str, tuple] = {
    "num_beams": (1,),
    "typical_p": (1,),
    "min_p": (0,),
    "top_h": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
}
_THEIR_TOP_K = 50
_OUR_KEY = "attn_jax_data"
_DATA_KEYS = (
    "columns",
    "label",
    "special_tokens",
    "row_length",
    "target_length",
    "too_long",
    "classes",
    "found_columns",
    "found_labels",
)


def family_of(config: Json) -> Family:
    if config.get("model_type") not in list(FAMILIES):
        raise UserError(
            f"Its family, {config.get('model_type')}, is unknown. The known ones are "
            f"{', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[config["model_type"]]


def read_model_config(family: Family, config: Json) -> ModelConfig:
    config = {
        **family.defaults,
        **{key: value for key, value in config.items() if value is not None},
    }
    for key, value in family.required.items():
        if config.get(key, value) != value:
            raise UserError(f"config.json has {key}={config[key]}; only {value} is supported.")
    values = {"family": family.model_type, **family.fixed}
    for key, ours in family.keys.items():
        if key in config and values.setdefault(ours, config[key]) != config[key]:
            raise UserError(
                f"config.json has {key}={config[key]}; only {values[ours]} is supported."
            )
    try:
        values |= family.read(config)
    except KeyError as error:
        raise UserError(f"config.json lacks {error}.") from None
    if "vocab_size" not in values:
        raise UserError("config.json lacks vocab_size.")
    values["activation"] = _ACTIVATIONS.get(values["activation"], values["activation"])
    model = ModelConfig(**values)
    return dataclasses.replace(
        model, max_length=model.max_length - _offset_in_limit(family, config, model)
    )


def write_model_config(family: Family, model: ModelConfig, tokens: Json) -> Json:
    values = dataclasses.asdict(model) | {"d_k": model.key_width}
    values["activation"] = {"gelu_tanh": "gelu_new"}.get(model.activation, model.activation)
    values["max_length"] += _offset_in_limit(family, tokens, model)
    config = {key: values[ours] for key, ours in family.keys.items()}
    return {"model_type": family.model_type} | config | tokens | family.write(model)


def _offset_in_limit(family: Family, config: Json, model: ModelConfig) -> int:
    """RoBERTa counts its unused positions in `max_position_embeddings`; BART does not."""
    return 0 if model.decoder_layers else family.position_offset(config)


def read_data(config: Json) -> Json:
    """The `data` keys of `config.json`. BART's prefix is a space, which `generate` never gets."""
    ours, prefix = config.get(_OUR_KEY) or {}, config.get("prefix")
    data = {key: ours[key] for key in _DATA_KEYS if key in ours}
    return data | ({"prefix": prefix} if isinstance(prefix, str) and prefix.strip() else {})


def write_data(data: DataConfig) -> Json:
    """Transformers has a key for the prefix, and keeps keys that it does not know."""
    own = {key: value for key in _DATA_KEYS if (value := getattr(data, key))}
    return {_OUR_KEY: own} | ({"prefix": data.prefix} if data.prefix else {})


def read_generation(settings: Json, *, causal: bool) -> DecodeConfig:
    """Their lengths count the start token, and ours do not."""
    settings = {key: value for key, value in settings.items() if value is not None}
    if causal:  # these count the prompt too, and are the model's limit if they are set at all
        settings = {k: v for k, v in settings.items() if k not in ("max_length", "min_length")}
    samples, phrases = settings.get("do_sample"), settings.get("bad_words_ids", [])
    idle = _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if samples else {})
    idle |= {"bad_words_ids": ()} if any(len(phrase) > 1 for phrase in phrases) else {}
    unsupported = [key for key in idle if key in settings and settings[key] not in idle[key]]
    sampling = {
        "temperature": settings.get("temperature", 1.0),
        "top_k": settings.get("top_k", _THEIR_TOP_K) or None,
        "top_p": None if settings.get("top_p") == 1 else settings.get("top_p"),
    }
    longest = settings["max_length"] - 1 if "max_length" in settings else None
    return DecodeConfig(
        beam=1 if samples else settings.get("num_beams", 1),
        length_penalty=settings.get("length_penalty", 1.0),
        length_offset=0,
        max_length=settings.get("max_new_tokens", longest),
        min_length=settings.get("min_new_tokens", max(0, settings.get("min_length", 0) - 1)),
        no_repeat_ngram=settings.get("no_repeat_ngram_size", 0),
        repetition_penalty=settings.get("repetition_penalty", 1.0),
        stop=settings.get("stop_strings", ()),
        start_token=settings.get("decoder_start_token_id"),
        first_token=settings.get("forced_bos_token_id"),
        last_token=settings.get("forced_eos_token_id"),
        end_tokens=settings.get("eos_token_id", ()),
        banned_tokens=(
            *settings.get("suppress_tokens", []),
            *(p[0] for p in phrases if len(p) == 1),
        ),
        unsupported=tuple(f"{key}={json.dumps(settings[key])}" for key in unsupported),
        **(sampling if samples else {}),
    )


def write_generation(
    decode: DecodeConfig, model: ModelConfig, tokenizer: Tokenizer, *, causal: bool
) -> Json:
    samples = (decode.temperature, decode.top_k, decode.top_p) != (None, None, None)
    beam = 1 if samples else decode.beam
    if beam > 1 and decode.length_offset and decode.length_penalty:
        warnings.warn(
            "Transformers' length penalty has no offset, so its beam search may choose other "
            "outputs. Greedy outputs are the same, and so are all with decode.length_offset=0.",
            stacklevel=2,
        )
    settings: Json = {
        "num_beams": beam,
        "max_length": 1 + min(decode.max_length or 511, model.max_length),
        "min_length": 1 + max(1, decode.min_length),
        "no_repeat_ngram_size": decode.no_repeat_ngram or None,
        "repetition_penalty": None if decode.repetition_penalty == 1 else decode.repetition_penalty,
        "stop_strings": list(decode.stop) or None,
        "forced_bos_token_id": decode.first_token,
        "forced_eos_token_id": decode.last_token,
        "suppress_tokens": [*tokenizer.unwritable, *decode.banned_tokens] or None,
    }
    if causal:
        lengths = {
            "max_new_tokens": decode.max_length or decode.extra_length,
            "min_new_tokens": decode.min_length,
        }
        settings |= lengths | {"max_length": None, "min_length": None}
    if beam > 1:
        settings |= {"length_penalty": decode.length_penalty, "early_stopping": "never"}
    if samples:
        settings |= {"do_sample": True, "temperature": decode.temperature, "top_p": decode.top_p}
        settings["top_k"] = decode.top_k or 0  # left out, it would be their default
    for key, _, value in (each.partition("=") for each in decode.unsupported):
        settings[key] = json.loads(value)
    return {key: value for key, value in settings.items() if value is not None}
