"""Every config key, with its default and its meaning. The defaults are the paper's base model."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from attn_jax.config.checks import Checked, Range, Trait, setting
from attn_jax.errors import UserError

MAX_BEAM = 1024
MAY_CHANGE, FILLED_IN, OWN, OWN_IF_SET = Trait

Count = Annotated[int, Range(1, below=2**31)]
Natural = Annotated[int, Range(0, below=2**31)]
Steps = Annotated[int, Range(1)]
Size = Annotated[int, Range(1, below=2**24)]
Depth = Annotated[int, Range(0, below=2**11)]  # each layer is traced, so more would seem to hang
Positive = Annotated[float, Range(0, open=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, below=1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Checked, section="model"):
    """The network."""

    vocab_size: Count | None = setting(None, FILLED_IN)
    """Rows of the embedding table. A run fills it in from its tokenizer."""
    encoder_layers: Depth = 6
    """N for the encoder."""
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
    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm or RMSNorm."""
    pre_norm: bool = False
    """Normalise each sub-layer's input and each stack's output, rather than each residual sum."""
    norm_epsilon: Positive = 1e-5
    """Added to the variance."""
    bias: bool = True
    """Biases in the attention and feed-forward projections."""
    positions: Literal[
        "sinusoidal", "sinusoidal_halves", "learned", "relative", "rotary", "alibi", "none"
    ] = "sinusoidal"
    """How word order comes in. `sinusoidal_halves` puts all sines before all cosines."""
    max_length: Count = 1024
    """The longest sequence that a trained model takes, and the size of a learned position table."""
    relative_buckets: Annotated[int, Range(4)] = 32
    """Size of the relative bias table."""
    relative_distance: Size = 128
    """Distances from this one on share one relative bias."""
    window: Natural | None = setting(None, OWN_IF_SET)
    """Restrict self-attention to this radius."""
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
    dtype: Literal["auto", "float32", "bfloat16"] = setting("auto", OWN, MAY_CHANGE)
    """Of activations; `auto` is bfloat16 on accelerators, and float32 on a CPU. Weights are float32."""
    attention: str = setting("softmax", OWN_IF_SET)
    """The paper's attention, or a function or subclass given to `register_attention` under this name."""
    backend: Literal["auto", "reference", "blockwise", "splash", "cudnn", "pallas"] = setting(
        "auto", OWN, MAY_CHANGE
    )
    """Attention in training. `pallas`, which `auto` tries on a TPU, must first pass a trial."""
    remat: bool = setting(False, OWN, MAY_CHANGE)
    """Recompute each layer for the gradient: less memory for about a third more arithmetic."""

    def _check(self) -> None:
        if self.d_model % self.heads and None in (self.d_k, self.d_v):
            raise UserError(
                f"model.d_model={self.d_model} does not divide into model.heads={self.heads}. "
                "Change one of them, or set model.d_k and model.d_v."
            )
        if self.heads % self.key_heads:
            raise UserError(f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}.")
        if self.positions == "rotary" and self.key_width % 2:
            raise UserError(f"Rotary positions need an even model.d_k, not {self.key_width}.")
        if self.positions == "relative" and self.relative_distance <= self.relative_buckets // 2:
            raise UserError("model.relative_distance must be over half of model.relative_buckets.")

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def key_width(self) -> int:
        return self.d_k or self.d_model // self.heads

    @property
    def value_width(self) -> int:
        return self.d_v or self.d_model // self.heads


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Checked, section="data"):
    """Where the text comes from: `path` if set, else `tfds`, else `corpus`."""

    path: str | None = setting(None, MAY_CHANGE)
    """A folder of text files, plain or compressed; for masked LM and classification, or a file."""
    tfds: str | None = setting(None, MAY_CHANGE)
    """A TensorFlow Datasets name, such as `wmt14_translate/de-en`, or a prepared folder."""
    corpus: Literal["multi30k", "generated"] | None = setting(None, MAY_CHANGE)
    """A built-in corpus: Multi30k, which is downloaded, or pairs generated from our grammar."""
    source: str = "en"
    """The source language: a file suffix, or a TFDS feature."""
    target: str = "de"
    """The target language, likewise."""
    train: str = setting("train", MAY_CHANGE)
    """The training split: a file stem, a file name with `{lang}` in it, or a TFDS split."""
    validation: str = setting("val", MAY_CHANGE)
    """The validation split, likewise. `val`, `valid`, `validation` and `dev` find each other."""
    test: str | None = setting(None, MAY_CHANGE)
    """A split to score once, when the run ends."""
    columns: tuple[str, ...] = setting((), MAY_CHANGE)
    """The one or two text columns of a table or of TFDS; found by name if unset."""
    label: str | None = setting(None, MAY_CHANGE)
    """The label column; found by name if unset."""
    encoding: str | None = setting(None, MAY_CHANGE)
    """Of the text files. Unset, it is UTF-8 or what a byte-order mark says."""
    prefix: str = ""
    """Put before every source sentence, in training and in `translate`, as T5 expects."""
    special_tokens: bool = False
    """Read `<extra_id_0>` and the like in pairs as special tokens, and keep them in outputs."""
    row_length: Annotated[int, Range(8, below=2**15)] = 256
    """Tokens in a packed row."""
    too_long: Literal["skip", "cut"] | None = None
    """What training does with longer examples, which it counts. Unset: skip pairs, cut labelled texts."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Checked, section="tokenizer"):
    """The vocabulary, which both languages share."""

    kind: Literal["bpe", "unigram", "word", "char"] = "bpe"
    """The SentencePiece model to train."""
    size: Annotated[int, Range(262, below=2**24)] = 37000
    """Pieces at most, counting 256 bytes and 5 special tokens."""
    path: str | None = setting(None, MAY_CHANGE)
    """Use this SentencePiece model or `tokenizer.json` rather than training one."""
    vectors: str | None = setting(None, MAY_CHANGE)
    """Start the embeddings from this word2vec or GloVe text file."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskConfig(Checked, section="task"):
    """What is learned."""

    kind: str = "translation"
    """`translation`, `masked_lm`, `classification`, or a name given to `register_task`."""
    weight: Positive = 1.0
    """The factor on this task's losses in a multi-task run."""
    label_smoothing: Fraction = 0.1
    """For translation."""
    consistency: NonNegative = 0.0
    """For translation: the weight on the divergence between two dropout passes (R-Drop)."""
    next_sentence: bool = True
    """For masked LM: also predict whether the second text follows the first."""
    pooling: Literal["first", "mean", "attention"] = "first"
    """For classification: how a text becomes one vector."""
    pooler_activation: Literal["tanh", "relu"] = "tanh"
    """For classification: the non-linearity between that vector and the logits."""
    labels: tuple[str, ...] = setting((), FILLED_IN)
    """For classification: the classes, in order. A run fills them in from its training data."""
    data: DataConfig | None = None
    """In a multi-task run: this task's data keys, laid over the top-level ones."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Checked, section="optimizer"):
    """The update rule and its learning rate."""

    kind: Literal["adam", "muon"] = "adam"
    """`muon` orthogonalises the updates of the layers' matrices, and leaves the rest to Adam."""
    schedule: Literal["paper", "linear", "cosine", "constant"] = "paper"
    """What follows the warm-up: decay by 1/√step, decay to 0 at the run's end, or none."""
    learning_rate: Positive | None = setting(None, MAY_CHANGE)
    """The peak; the paper's (d_model · warmup_steps)^-0.5 if unset."""
    warmup_steps: Count = setting(4000, MAY_CHANGE)
    """Except in the paper's schedule, the warm-up takes a quarter of the run at most."""
    beta1: Fraction = 0.9
    """Adam's β1."""
    beta2: Fraction = 0.98
    """Adam's β2."""
    epsilon: Positive = 1e-9
    """Adam's ε."""
    weight_decay: NonNegative = 0.0
    """Decoupled, as in AdamW, on matrices only."""
    clip_norm: Positive | None = setting(None, MAY_CHANGE)
    """Scale the gradient down to this global norm."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(Checked, section="train"):
    """The run. Setting one of `steps`, `minutes` and `epochs` clears inherited values of the others."""

    steps: Steps | None = setting(None, MAY_CHANGE)
    """The run's length in optimizer steps."""
    minutes: Positive | None = setting(None, MAY_CHANGE)
    """The run's length in wall time, over all restarts. Of several lengths, the first to run out ends it."""
    epochs: Positive | None = setting(None, MAY_CHANGE)
    """The run's length in passes over the training data; with several tasks, over the largest."""
    batch_tokens: Count = 25600
    """Token slots a side in one step, over all devices and microbatches, for each task."""
    microbatches: Annotated[int, Range(1, below=2**16)] = setting(1, MAY_CHANGE)
    """Accumulate each step's gradient over this many parts of the batch, to save memory."""
    seed: Annotated[int, Range(0, below=2**32)] = 0
    """Fixes the first weights, the order of the data and dropout."""
    log_every: Steps = setting(100, MAY_CHANGE)
    """Steps between lines of `metrics.jsonl`."""
    validate_every: Annotated[int, Range(0)] = setting(1000, MAY_CHANGE)
    """Steps between validations. The last step is validated too; 0 switches validation off."""
    checkpoint_every: Steps = setting(1000, MAY_CHANGE)
    """Steps between checkpoints."""
    average: Steps = setting(1, MAY_CHANGE)
    """Keep this many checkpoints; above 1, a finished run's model is their mean."""
    patience: Steps | None = setting(None, MAY_CHANGE)
    """Stop after this many validations in a row without a new best."""
    profile: Count | None = setting(None, MAY_CHANGE)
    """Trace five steps from this one on into the run's `tensorboard/`, for XProf or Perfetto."""
    freeze: tuple[str, ...] = ()
    """Weights that stay as they start, by name or pattern: `embedding`, `encoder.layers.[0-3]`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeConfig(Checked, section="decode"):
    """How a model translates unless a call says otherwise. Validation is always greedy."""

    beam: Annotated[int, Range(1, below=MAX_BEAM + 1)] = setting(4, MAY_CHANGE)
    """Beam width; 1 is greedy."""
    length_penalty: float = setting(0.6, MAY_CHANGE)
    """α: scores are divided by ((offset + length) / (offset + 1))^α."""
    length_offset: NonNegative = setting(5.0, MAY_CHANGE)
    """That offset: 5 in the paper, 0 in Transformers."""
    extra_length: Natural = setting(50, MAY_CHANGE)
    """The output has at most this many tokens more than the input."""
    max_length: Count | None = setting(None, MAY_CHANGE)
    """A fixed limit on the output's tokens, in place of `extra_length`."""
    min_length: Natural = setting(0, MAY_CHANGE)
    """Tokens to write before the end token is allowed."""
    no_repeat_ngram: Natural = setting(0, MAY_CHANGE)
    """No n-gram of this size occurs twice in an output."""
    start_token: Natural | None = None
    """The decoder's first input; the tokenizer's start token if unset."""
    first_token: Natural | None = None
    """A token that every output starts with."""
    last_token: Natural | None = None
    """A token that an output which reaches the limit ends with."""
    banned_tokens: tuple[Natural, ...] = ()
    """Tokens that are never written."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig(Checked, section="mesh"):
    """How the devices are arranged. The sizes multiply to the number of devices."""

    data: Count | None = setting(None, MAY_CHANGE)
    """Copies of the model, each with a part of the batch; all remaining devices if unset."""
    fsdp: Count = setting(1, MAY_CHANGE)
    """Splits the batch too, and with it the weights and the optimizer's state."""
    tensor: Count = setting(1, MAY_CHANGE)
    """Splits the heads, the feed-forward layers and the vocabulary."""
    sequence: Count = setting(1, MAY_CHANGE)
    """Splits each row along its length, for rows that are too long for one device."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Checked, section=""):
    """A whole experiment."""

    init: str | None = None
    """Start from this model's shape, tokenizer and weights: anything that `aj.load` opens."""
    task: TaskConfig = dataclasses.field(default_factory=TaskConfig)
    tasks: Mapping[str, TaskConfig] = dataclasses.field(default_factory=dict)
    """Several named tasks that share one encoder, in place of `task`."""
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    tokenizer: TokenizerConfig = dataclasses.field(default_factory=TokenizerConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    decode: DecodeConfig = dataclasses.field(default_factory=DecodeConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    # No key: which keys came as overrides, and so are surely what the user means.
    overridden: frozenset[str] = dataclasses.field(default=frozenset(), repr=False, compare=False)

    def _check(self) -> None:
        if self.task.data is not None:
            raise UserError("task.data is for the tasks of a multi-task run. Set data.* instead.")
        for name in self.tasks:
            if not name.isidentifier():
                raise UserError(f"tasks.{name}: name a task with letters, digits and underscores.")


def named_tasks(config: Config) -> Mapping[str, TaskConfig]:
    """The tasks of a multi-task run, or else the one task under the name of its kind."""
    return config.tasks or {config.task.kind: config.task}


def with_tasks(config: Config, tasks: Mapping[str, TaskConfig]) -> Config:
    """The reverse of `named_tasks`."""
    if config.tasks:
        return dataclasses.replace(config, tasks=tasks)
    return dataclasses.replace(config, task=next(iter(tasks.values())))


def replace_keys(config: Config, section: str, **values: Any) -> Config:
    changed: dict[str, Any] = {section: dataclasses.replace(getattr(config, section), **values)}
    return dataclasses.replace(config, **changed)
