"""Refuses keys that the user set and that nothing would read. `Mixture` does so for a task's own."""

import fnmatch

from attn_jax.config import Config
from attn_jax.config.schema import named_tasks
from attn_jax.errors import UserError
from attn_jax.models import MultiHeadAttention
from attn_jax.models.parts import is_built_in, parts_of
from attn_jax.tasks.base import task_class
from attn_jax.variants.latent import Latent


def check_keys(config: Config) -> None:
    model, train = config.model, config.train
    writes = any(task_class(task.kind).needs_decoder for task in named_tasks(config).values())
    trains_vocabulary = config.init is not None or config.tokenizer.path is None
    # A user's mixer may read any key, and cross-attention is softmax beside any mixer.
    mixers = [part for name, part in parts_of(model).items() if name.startswith("model.attention=")]
    has_softmax = bool(model.encoder_layers and model.decoder_layers) or any(
        issubclass(part, MultiHeadAttention) or not is_built_in(part) for part in mixers
    )
    has_scores, softmax = has_softmax or Latent in mixers, "a layer of model.attention=softmax"
    is_scaled, blends = model.rotary_scaling is not None, model.rotary_scaling in ("yarn", "llama3")
    needs = {  # whether it is read, and what that takes
        "decode.*": (writes, "a task that writes text"),
        "tokenizer.kind": (trains_vocabulary, "tokenizer.path=none"),
        "tokenizer.size": (trains_vocabulary, "tokenizer.path=none"),
        "model.relative_buckets": (model.has_relative_bias, "model.positions=relative"),
        "model.relative_distance": (model.has_relative_bias, "model.positions=relative"),
        "model.*rotary_base": (model.positions == "rotary", "model.positions=rotary"),
        "model.rotary_scaling": (model.positions == "rotary" or not is_scaled, "rotary positions"),
        "model.rotary_factor": (is_scaled, "a model.rotary_scaling"),
        "model.rotary_length": (blends, "model.rotary_scaling=yarn or llama3"),
        "model.rotary_turns": (blends, "model.rotary_scaling=yarn or llama3"),
        "model.rotary_gain": (model.rotary_scaling == "yarn", "model.rotary_scaling=yarn"),
        "model.qkv_bias": (not model.bias and has_softmax, f"model.bias=false, and {softmax}"),
        **{
            f"model.{key}": (has_softmax or not getattr(model, key), softmax)
            for key in ("qk_norm", "attention_gate", "sinks", "score_cap")
        },
        **{
            f"model.{key}": (has_scores or not getattr(model, key), softmax)
            for key in ("window", "attention_dropout")
        },
        "model.window_rotary_base": (model.window is not None, "a model.window"),
        "model.first_norm": (model.pre_norm, "model.pre_norm=true"),
        "model.norm_bias": (model.norm == "layer", "model.norm=layer"),
        "model.remat_keeps": (model.remat, "model.remat=true"),
        "train.profile": (not train.steps or (train.profile or 0) <= train.steps, "a longer run"),
    }
    for pattern, (is_read, need) in needs.items():
        if not is_read and (keys := _chosen(config, pattern)):
            raise UserError(f"{keys} would have no effect: it needs {need}. Or leave it out.")


def check_optimizer_keys(config: Config, *, is_replaced: bool) -> None:
    if is_replaced and (keys := _chosen(config, "optimizer.*")):
        raise UserError(
            f"{keys} would have no effect, since optimizer= replaces all of [optimizer]. Leave it "
            "out, and build it into the Optax transformation."
        )


def _chosen(config: Config, pattern: str) -> str:
    return ", ".join(sorted(fnmatch.filter(config.chosen_keys(), pattern)))
