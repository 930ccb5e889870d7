"""The keys that describe the network. The defaults are the paper's base model."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from attn_jax.config.checks import (
    FILLED_IN,
    MAY_CHANGE,
    OWN,
    OWN_IF_SET,
    Checked,
    Count,
    Depth,
    Fraction,
    Names,
    Natural,
    Positive,
    Range,
    Size,
    setting,
)
from attn_jax.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Checked, section="model"):
    """The network."""

    vocab_size: Count | None = setting(None, FILLED_IN)
    """Rows of the embedding table. A run fills it in from its tokenizer."""
    encoder_layers: Depth = 6
    """N for the encoder; a `causal_lm` has none."""
    decoder_layers: Depth = 6
    """N for the decoder; 0 makes an encoder alone."""
    d_model: Size = 512
    """Width of the embeddings and of every layer's output."""
    d_ff: Size = 2048
    """Inner width of the feed-forward layers."""
    heads: Size = 8
    """h, the number of attention heads."""
    kv_heads: Size | None = None
    """Heads of keys and values, each shared by a group of query heads; `heads` if unset."""
    d_k: Size | None = None
    """Width of a head's queries and keys; d_model / heads if unset."""
    d_v: Size | None = None
    """Width of a head's values; d_model / heads if unset."""
    dropout: Fraction = setting(0.1, OWN)
    """On the embeddings and on each sub-layer's output, as in the paper."""
    attention_dropout: Fraction = setting(0.0, OWN)
    """On the attention weights. Splash and cuDNN cannot apply it."""
    activation_dropout: Fraction = setting(0.0, OWN)
    """Inside the feed-forward layers."""
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = "relu"
    """The feed-forward layers' non-linearity."""
    gated: bool = False
    """Multiply the activation by a second projection, as Flan-T5 does."""
    norm: str = setting("layer", OWN_IF_SET)
    """`layer` for LayerNorm, `rms` for RMSNorm, or a name given to `register_norm`."""
    pre_norm: bool = False
    """Normalise each sub-layer's input and each stack's output, rather than each residual sum."""
    norm_bias: bool = True
    """A bias in each LayerNorm."""
    first_norm: bool = True
    """With `pre_norm`: a norm before the first layer's attention too. ModernBERT has none."""
    norm_epsilon: Positive = 1e-5
    """Added to the variance."""
    bias: bool = True
    """Biases in the attention and feed-forward projections."""
    qkv_bias: bool = False
    """Without `bias`: biases for the queries, keys and values alone, as Qwen2 has."""
    qk_norm: bool = False
    """RMSNorm on each head's queries and keys, before rotary positions."""
    attention_gate: bool = False
    """Multiply the heads' results by a sigmoid of a projection of the input (Qiu et al., 2025)."""
    sinks: bool = False
    """A learned score for each head that takes part in its softmax, so that it may attend to nothing."""
    convolution: Annotated[int, Range(2, below=65)] | None = None
    """Add a causal convolution over this many tokens to the input of each self-attention."""
    positions: Literal[
        "sinusoidal",
        "sinusoidal_halves",
        "sinusoidal_fairseq",
        "learned",
        "relative",
        "rotary",
        "alibi",
        "none",
    ] = "sinusoidal"
    """How word order comes in. `_halves` puts all sines before all cosines; `_fairseq` is M2M-100's."""
    max_length: Count = 1024
    """The longest sequence that a trained model takes, and the size of a learned position table."""
    relative_bias: bool = False
    """Add the bias of `relative` positions beside another kind, as MPNet does beside learned ones."""
    relative_buckets: Annotated[int, Range(4)] = 32
    """Size of the relative bias table."""
    relative_distance: Size = 128
    """Distances from this one on share one relative bias."""
    window: Natural | None = setting(None, OWN_IF_SET)
    """Restrict self-attention to this radius."""
    full_every: Size | None = setting(None, OWN_IF_SET)
    """With `window`: layer 0, and each this many layers after it, attends in full."""
    rotary_base: Positive = 10000.0
    """Of the wavelengths of rotary positions."""
    window_rotary_base: Positive | None = None
    """The same in layers that have a window; `rotary_base` if unset."""
    rotary_scaling: Literal["linear", "yarn", "llama3"] | None = setting(None, OWN_IF_SET)
    """Slow the rotary positions down for longer texts: all of them, or only the slow ones."""
    rotary_factor: Annotated[float, Range(1)] | None = setting(None, OWN_IF_SET)
    """With `rotary_scaling`: by how much."""
    rotary_length: Count | None = setting(None, OWN_IF_SET)
    """For `yarn` and `llama3`: the length that the model had before it was scaled."""
    rotary_turns: tuple[Positive, ...] = setting((), OWN_IF_SET)
    """The turns in that length between which channels are partly slowed; 1,32 for `yarn`, else 1,4."""
    rotary_gain: Positive | None = setting(None, OWN_IF_SET)
    """For `yarn`: the factor on queries and keys; 1 + 0.1 · ln(`rotary_factor`) if unset."""
    score_cap: Positive | None = setting(None, OWN_IF_SET)
    """Squash attention's scores to within this of 0, by cap · tanh(score / cap)."""
    tie: Literal["all", "input", "output", "none"] = "all"
    """Which of the source, target and output matrices are one: all, the first or last two, none."""
    scale_embeddings: bool = True
    """Multiply embeddings by √d_model."""
    scale_attention: bool = True
    """Divide scores by √d_k."""
    scale_output: bool = False
    """Divide the decoder's output by √d_model before the logits, as T5 does."""
    output_bias: bool = False
    """Add a bias to the logits."""
    embedding_norm: bool = False
    """Normalise the sum of embeddings and positions, as BERT and BART do."""
    token_types: Natural = 0
    """Number of BERT's segment embeddings."""
    family: str | None = None
    """Transformers' `model_type` for the model that it began as, which an export then prefers."""
    dtype: Literal["auto", "float32", "bfloat16"] = setting("auto", OWN, MAY_CHANGE)
    """Of activations; `auto` is bfloat16 on accelerators, and float32 on a CPU. Weights are float32."""
    attention: Names = setting("softmax", OWN_IF_SET)
    """The paper's, [another built-in one](mechanisms.md), or your own. A list repeats through the depth."""
    feed_forward: Names = setting("dense", OWN_IF_SET)
    """The paper's, `experts`, or a name given to `register_feed_forward`. A list is repeated likewise."""
    options: Mapping[str, Any] = dataclasses.field(
        default_factory=dict, hash=False, metadata={"traits": (OWN_IF_SET,)}
    )
    """`model.options.NAME` goes to each part whose `__init__` has an argument of that name."""
    allow_failing: tuple[Literal["causality", "isolation", "finiteness", "decoding"], ...] = (
        setting((), OWN_IF_SET, MAY_CHANGE)
    )
    """Checks of the audit that a part breaks on purpose. Every report marks such a run."""
    backend: Literal["auto", "reference", "blockwise", "splash", "cudnn", "pallas"] = setting(
        "auto", OWN, MAY_CHANGE
    )
    """Attention in training. `auto` takes our kernel, `pallas`, if it wins a trial on a TPU or a GPU."""
    remat: bool = setting(False, OWN, MAY_CHANGE)
    """Recompute each layer for the gradient: less memory for about a third more arithmetic."""
    remat_keeps: Literal["nothing", "projections", "products"] = setting("nothing", OWN, MAY_CHANGE)
    """With `remat`, what is not recomputed: attention's four projections, or every linear layer."""
    scan: bool | None = setting(None, OWN, MAY_CHANGE)
    """Run layers as a scan, which compiles faster. Unset: to train over 12 on an accelerator."""

    def _check(self) -> None:
        if self.d_model % self.heads and None in (self.d_k, self.d_v):
            raise UserError(
                f"model.d_model={self.d_model} does not divide into model.heads={self.heads}. "
                "Change one of them, or set model.d_k and model.d_v."
            )
        if "," in self.norm:
            raise UserError(
                f"model.norm={self.norm} must name one norm, which all layers then have."
            )
        if self.heads % self.key_heads:
            raise UserError(f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}.")
        if self.full_every and self.window is None:
            raise UserError("model.full_every needs a model.window for the layers between.")
        if self.positions == "rotary" and self.key_width % 2:
            raise UserError(f"Rotary positions need an even model.d_k, not {self.key_width}.")
        if self.has_relative_bias and self.relative_distance <= self.relative_buckets // 2:
            raise UserError("model.relative_distance must be over half of model.relative_buckets.")
        if self.rotary_scaling and not self.rotary_factor:
            raise UserError("model.rotary_scaling needs a model.rotary_factor, such as 4.")
        if self.rotary_scaling in ("yarn", "llama3") and not self.rotary_length:
            raise UserError(
                f"model.rotary_scaling={self.rotary_scaling} needs model.rotary_length, the length "
                "that the model was trained at."
            )
        if (turns := self.rotary_turns) and (len(turns) != 2 or turns[0] >= turns[1]):
            raise UserError("model.rotary_turns takes two numbers, the smaller first, as in 1,32.")

    def window_in(self, layer: int) -> int | None:
        """The radius of that layer's self-attention, if it has one."""
        return None if self.full_every and layer % self.full_every == 0 else self.window

    def rotary_base_in(self, layer: int) -> float:
        """The base of that layer's rotary positions."""
        windowed = self.window_in(layer) is not None
        return (windowed and self.window_rotary_base) or self.rotary_base

    @property
    def has_relative_bias(self) -> bool:
        return self.relative_bias or self.positions == "relative"

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def key_width(self) -> int:
        return self.d_k or self.d_model // self.heads

    @property
    def value_width(self) -> int:
        return self.d_v or self.d_model // self.heads
