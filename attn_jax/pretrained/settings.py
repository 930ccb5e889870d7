"""Between Hugging Face's `config.json` and `generation_config.json`, and our config."""

import dataclasses
import warnings

from attn_jax.config import DecodeConfig, ModelConfig
from attn_jax.data import Tokenizer
from attn_jax.errors import UserError
from attn_jax.pretrained.families import FAMILIES
from attn_jax.pretrained.families.family import Family, Json

_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}
# Each with the value at which it does nothing.
_IGNORED_GENERATION: dict[str, tuple] = {
    "early_stopping": (False, "never"),
    "do_sample": (False,),
    "repetition_penalty": (1,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "num_beam_groups": (1,),
    "num_return_sequences": (1,),
    "begin_suppress_tokens": ([],),
    "sequence_bias": ([],),
    "exponential_decay_length_penalty": (),
    "penalty_alpha": (0,),
    "force_words_ids": ([],),
    "renormalize_logits": (False,),
}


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


def read_generation(settings: Json, name: str, *, causal: bool) -> DecodeConfig:
    """Their lengths count the start token, and ours do not."""
    settings = {key: value for key, value in settings.items() if value is not None}
    if causal:  # these count the prompt too, and are the model's limit if they are set at all
        settings = {k: v for k, v in settings.items() if k not in ("max_length", "min_length")}
    ignored = [
        key
        for key, idle in _IGNORED_GENERATION.items()
        if key in settings and settings[key] not in idle
    ]
    phrases = settings.get("bad_words_ids", [])
    if any(len(phrase) > 1 for phrase in phrases):
        ignored.append("bad_words_ids of several tokens")
    if ignored:
        warnings.warn(
            f"these generation settings of {name} are ignored: {', '.join(ignored)}.", stacklevel=2
        )
    longest = settings["max_length"] - 1 if "max_length" in settings else None
    return DecodeConfig(
        beam=settings.get("num_beams", 1),
        length_penalty=settings.get("length_penalty", 1.0),
        length_offset=0,
        max_length=settings.get("max_new_tokens", longest),
        min_length=settings.get("min_new_tokens", max(0, settings.get("min_length", 0) - 1)),
        no_repeat_ngram=settings.get("no_repeat_ngram_size", 0),
        start_token=settings.get("decoder_start_token_id"),
        first_token=settings.get("forced_bos_token_id"),
        last_token=settings.get("forced_eos_token_id"),
        end_tokens=settings.get("eos_token_id", ()) if causal else (),
        banned_tokens=(
            *settings.get("suppress_tokens", []),
            *(p[0] for p in phrases if len(p) == 1),
        ),
    )


def write_generation(
    decode: DecodeConfig, model: ModelConfig, tokenizer: Tokenizer, *, causal: bool
) -> Json:
    if decode.beam > 1 and decode.length_offset and decode.length_penalty:
        warnings.warn(
            "Transformers' length penalty has no offset, so its beam search may choose other "
            "outputs. Greedy outputs are the same, and so are all with decode.length_offset=0.",
            stacklevel=2,
        )
    settings = {
        "num_beams": decode.beam,
        "max_length": 1 + min(decode.max_length or 511, model.max_length),
        "min_length": 1 + max(1, decode.min_length),
        "no_repeat_ngram_size": decode.no_repeat_ngram or None,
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
    beams = (
        {"length_penalty": decode.length_penalty, "early_stopping": "never"}
        if decode.beam > 1
        else {}
    )
    return {key: value for key, value in settings.items() if value is not None} | beams
