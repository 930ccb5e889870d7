"""Every section of a config but the model's: each key, with its default and its meaning."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from attn_jax.config.checks import (
    FILLED_IN,
    MAY_CHANGE,
    OWN,
    Checked,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Origin,
    Positive,
    Range,
    Size,
    Steps,
    default_of,
    each_key,
    keys_of,
    setting,
)
from attn_jax.config.model import ModelConfig
from attn_jax.errors import UserError

MAX_BEAM = 1024
LENGTHS = ("steps", "minutes", "epochs", "tokens", "flops")
"""The keys of `train` that say how long a run is."""

TABLES = ("model.options", "embed.prompts")
"""Keys whose entries the user names. To choose an entry is to choose its table too."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Checked, section="data"):
    """Where the text comes from: `path` if set, else `tfds`, else `corpus`."""

    path: str | None = setting(None, MAY_CHANGE)
    """A file, a folder, or a pattern such as `c4/*.json.gz`."""
    tfds: str | None = setting(None, MAY_CHANGE)
    """A TensorFlow Datasets name, such as `wmt14_translate/de-en`, or a prepared folder."""
    corpus: Literal["multi30k", "generated"] | None = setting(None, MAY_CHANGE)
    """A built-in corpus: Multi30k, which is downloaded, or pairs generated from our grammar."""
    source: str = "en"
    """The source language: a file suffix, or a TFDS feature."""
    target: str = "de"
    """The target language, likewise."""
    pairs: tuple[str, ...] = ()
    """Several directions for one model, such as `en-de,en-fr`, in place of `source` and `target`."""
    temperature: Positive = 1.0
    """Each of `pairs` is drawn in proportion to its number of sentences to the power 1 / this."""
    mix: tuple[str, ...] = ()
    """Further corpora of pairs to train on, each with its share of the pairs drawn: `mine.tsv:0.25`."""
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
    classes: tuple[str, ...] = setting((), MAY_CHANGE, FILLED_IN)
    """What the labels 0, 1, ... of a file stand for, where the model's classes have names."""
    found_columns: tuple[str, ...] = setting((), MAY_CHANGE, FILLED_IN)
    """Filled in by the run: the text columns of its training table, by which other files are read."""
    found_labels: tuple[str, ...] = setting((), MAY_CHANGE, FILLED_IN)
    """Filled in by the run: the columns of its labels, likewise."""
    encoding: str | None = setting(None, MAY_CHANGE)
    """Of the text files. Unset, it is UTF-8 or what a byte-order mark says."""
    prefix: str = ""
    """Put before every source sentence, in training and in `translate`, as T5 expects."""
    special_tokens: bool = False
    """Read `<extra_id_0>` and the like in pairs as special tokens, and keep them in outputs."""
    chat_template: str | None = setting(None, FILLED_IN)
    """The Jinja text that writes a conversation out. A run fills in its model's own, or a plain one."""
    row_length: Annotated[int, Range(8, below=2**15)] = 256
    """Tokens in a packed row. Unless `too_long` is set, rows grow to hold the longest example."""
    target_length: Annotated[int, Range(8, below=2**15)] | None = None
    """Tokens in a row of targets, where those are far shorter than their sources; else `row_length`."""
    too_long: Literal["skip", "cut"] | None = None
    """What training does with longer examples. Unset, one over the model's limit is refused."""
    edition: Annotated[int, Range(1, below=3)] = 2
    """Of the rules that make training rows. A run keeps its own, so that it resumes on the same rows."""

    def _check(self) -> None:
        if (self.target_length or 0) > self.row_length:
            raise UserError(
                f"data.target_length={self.target_length} is over data.row_length={self.row_length}."
            )
        if len(set(self.directions)) < len(self.directions):
            raise UserError(f"data.pairs names a direction twice: {','.join(self.pairs)}.")
        if (total := sum(self.shares.values())) >= 1:
            raise UserError(
                f"The shares of data.mix add up to {total:g}. Keep them below 1: the main corpus "
                "gets the rest."
            )

    @property
    def shares(self) -> dict[str, float]:
        """Of each corpus in `mix`."""
        return _weighted(self.mix, "data.mix", "mine.tsv:0.25")

    @property
    def directions(self) -> list[tuple[str, str]]:
        """Each source language with its target language."""
        found = [pair.split(":" if ":" in pair else "-") for pair in self.pairs]
        for pair, sides in zip(self.pairs, found, strict=True):
            if len(sides) != 2 or not all(sides):
                raise UserError(
                    f"data.pairs has {pair!r}. Write a direction as en-de, or as en:pt-BR."
                )
        return [(source, target) for source, target in found] or [(self.source, self.target)]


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
    """`translation`, [another built-in task](tasks.md), or a name given to `register_task`."""
    weight: Positive = 1.0
    """The factor on this task's losses in a multi-task run."""
    label_smoothing: Fraction = 0.1
    """For translation."""
    consistency: NonNegative = 0.0
    """For translation: the weight on the divergence between two dropout passes (R-Drop)."""
    metric: Literal["bleu", "rouge"] = setting("bleu", MAY_CHANGE)
    """For translation: what scores the outputs, and so chooses the best checkpoint."""
    noise: Annotated[float, Range(0, below=0.9, open=True)] | None = None
    """The share of tokens that are hidden. Unset: 0.15 for span corruption, and 0.3 for denoising."""
    span_length: Annotated[float, Range(1, below=100)] = 3.0
    """For span corruption and denoising: the mean length of a hidden span."""
    shuffle_sentences: bool = True
    """For denoising: also put a row's sentences in a random order."""
    next_sentence: bool = True
    """For masked LM: also predict whether the second text follows the first."""
    pooling: Literal["first", "last", "mean", "attention"] = "first"
    """For classification: how a text becomes one vector."""
    pooler_activation: Literal["tanh", "relu"] = "tanh"
    """For classification: the non-linearity between that vector and the logits."""
    head_norm: bool = False
    """ModernBERT's head: a hidden layer with the model's own activation, and then a norm."""
    labels: tuple[str, ...] = setting((), FILLED_IN)
    """The classes or the tags, in order. A run fills them in from its training data."""
    class_weights: tuple[str, ...] = ()
    """For classification: `balanced`, or what some labels count for in the loss, as in `spam:10`."""
    window: Annotated[int, Range(8)] | None = setting(None, FILLED_IN)
    """For tagging and answering: tokens that are read at once. A run fills in `data.row_length`."""
    no_answer: bool | None = setting(None, FILLED_IN)
    """For answering: whether "no answer" is one. A run sets it if its data has such questions."""
    longest_answer: Count = setting(30, MAY_CHANGE)
    """For answering: in tokens."""
    temperature: Positive = 0.05
    """For contrastive training: cosines are divided by this before the softmax."""
    pairs: Size = 8
    """For recall: the keys in a row, each with a value, and each asked for once."""
    copied: Size = 16
    """For copying: the length of the string."""
    symbols: Annotated[int, Range(2, below=2**16)] = 256
    """For recall and copying: how many different ones there are."""
    data: DataConfig | None = None
    """In a multi-task run: this task's data keys, laid over the top-level ones."""

    def _check(self) -> None:
        self.label_weights  # noqa: B018  (which refuses what it cannot read)

    @property
    def label_weights(self) -> dict[str, float]:
        """Those that `class_weights` names."""
        named = () if self.class_weights == ("balanced",) else self.class_weights
        return _weighted(named, "task.class_weights", "spam:10; or write balanced alone")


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
    """The run. Setting one of its five lengths clears inherited values of the others."""

    steps: Steps | None = setting(None, MAY_CHANGE)
    """The run's length in optimizer steps."""
    minutes: Positive | None = setting(None, MAY_CHANGE)
    """The run's length in wall time, over all restarts. Of several lengths, the first to run out ends it."""
    epochs: Positive | None = setting(None, MAY_CHANGE)
    """The run's length in passes over the training data; with several tasks, over the largest."""
    tokens: Steps | None = setting(None, MAY_CHANGE)
    """The run's length in token slots, as `batch_tokens` counts them, over all tasks."""
    flops: Positive | None = setting(None, MAY_CHANGE)
    """The run's length in FLOPs of matrix products, forward and backward, such as 1e15."""
    batch_tokens: Count = 25600
    """Token slots a side in one step, over all devices and microbatches, for each task."""
    microbatches: Annotated[int, Range(1, below=2**16)] = setting(1, MAY_CHANGE)
    """Accumulate each step's gradient over this many parts of the batch, to save memory."""
    reduce_dtype: Literal["auto", "float32", "bfloat16"] = setting("auto", MAY_CHANGE)
    """In which devices add up gradients. `auto`: layers' as their activations, embeddings' in float32."""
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

    @property
    def lengths(self) -> dict[str, float]:
        """Those that are set."""
        return {name: getattr(self, name) for name in LENGTHS if getattr(self, name)}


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
    """No n-gram of this size occurs twice in an output, or in a causal model's prompt and output."""
    repetition_penalty: Positive = setting(1.0, MAY_CHANGE)
    """Above 1, a token that the text has already is less likely, by Transformers' rule."""
    stop: tuple[str, ...] = setting((), MAY_CHANGE)
    """An output ends before the first of these strings."""
    temperature: Positive | None = setting(None, MAY_CHANGE)
    """Sample, with the logits divided by this."""
    top_k: Count | None = setting(None, MAY_CHANGE)
    """Sample among this many of the likeliest tokens."""
    top_p: Positive | None = setting(None, MAY_CHANGE)
    """Sample among the likeliest tokens that together have this probability."""
    split_sentences: bool | None = setting(None, MAY_CHANGE, FILLED_IN, OWN)
    """Translate a paragraph sentence by sentence. A run sets it if it trains on single sentences."""
    placeholders: bool | None = setting(None, MAY_CHANGE, FILLED_IN, OWN)
    """Keep tags and placeholders in translating. A run turns it off if its own pairs do not."""
    start_token: Natural | None = None
    """The decoder's first input; the tokenizer's start token if unset."""
    first_token: Natural | None = None
    """A token that every output starts with."""
    last_token: Natural | None = None
    """A token that an output which reaches the limit ends with."""
    banned_tokens: tuple[Natural, ...] = ()
    """Tokens that are never written."""
    end_tokens: tuple[Natural, ...] = ()
    """Tokens that end an output, in place of the tokenizer's end token."""
    unsupported: tuple[str, ...] = setting((), OWN, MAY_CHANGE)
    """An import's generation settings that we cannot follow. While it has any, it writes nothing."""

    def _check(self) -> None:
        if (self.top_p or 0) > 1:
            raise UserError(f"decode.top_p must be 1 at most, not {self.top_p}.")
        if "" in self.stop:
            raise UserError(
                "A stop string is empty, and would end every output at once. Remove it."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraConfig(Checked, section="lora"):
    """Low-rank adapters (Hu et al., 2021), which learn while the weights of `init` stay as they are."""

    rank: Size | None = None
    """Of each adapter. Setting it switches them on."""
    alpha: Positive | None = None
    """An adapter's output is multiplied by alpha / rank. Unset, it is twice the rank."""
    targets: tuple[str, ...] = ("query", "value")
    """Layers by the end of their name, such as `key` or `cross_attention.*`; `*` is all of the blocks'."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbedConfig(Checked, section="embed"):
    """A `contrastive` model's recipe for a text's vector. A run takes it from an `init` that has one."""

    pooling: tuple[Literal["mean", "first", "last", "max", "weighted_mean", "sqrt_mean"], ...] = (
        "mean",
    )
    """How the tokens become one vector; several are joined end to end."""
    dense: tuple[Count, ...] = ()
    """The widths of the dense layers that follow."""
    dense_activations: tuple[Literal["identity", "tanh", "relu", "gelu", "silu"], ...] = ()
    """One for each of those layers; unset, they are linear."""
    normalize: bool = True
    """Scale the vector to length 1."""
    max_length: Annotated[int, Range(4)] | None = setting(None, MAY_CHANGE)
    """Tokens that are read of a text; the model's limit if unset."""
    lower_case: bool = False
    """Lower a text's case before it is tokenised."""
    prompts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Texts to put before a text, by name. Training puts `query` and `document` before a pair's sides."""
    default_prompt: str | None = None
    """The name of the prompt to use where none is chosen."""
    pool_prompt: bool = True
    """Whether the prompt's own tokens are pooled too."""
    unsupported: str | None = setting(None, OWN, MAY_CHANGE)
    """Why an import's recipe cannot be followed. While it is set, `embed` needs a `pooling`."""

    def _check(self) -> None:
        if not self.pooling:
            raise UserError("embed.pooling is empty. Name at least one, such as mean.")
        if len(self.dense_activations) not in (0, len(self.dense)):
            raise UserError("embed.dense_activations needs one entry for each of embed.dense.")
        if self.default_prompt not in (None, *self.prompts):
            raise UserError(
                f"embed.default_prompt={self.default_prompt} is not among embed.prompts."
            )

    @property
    def activations(self) -> tuple[str, ...]:
        return self.dense_activations or ("identity",) * len(self.dense)

    def widths(self, d_model: int) -> tuple[int, ...]:
        """Of the pooled vector, and after each dense layer."""
        return (len(self.pooling) * d_model, *self.dense)

    def limit(self, most: int) -> int:
        """`max_length`, where there is room for `most` tokens."""
        return min(self.max_length or most, most)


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
    embed: EmbedConfig = dataclasses.field(default_factory=EmbedConfig)
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    # No key: who set the keys.
    origin: Origin = dataclasses.field(default=Origin(), repr=False, compare=False)

    def chosen_keys(self, *, or_stored: bool = False) -> frozenset[str]:
        """The keys that the user set: in an override, in a file of their own, or in Python.

        Args:
            or_stored: Also those that come from a run's own `config.toml`, which has every key.
        """
        listed = self.origin.chosen | (self.origin.stored if or_stored else frozenset())
        entries = frozenset(key for key in listed if key.rpartition(".")[0] in TABLES)
        listed |= {entry.rpartition(".")[0] for entry in entries}
        return entries.union(
            key
            for key, section, name in each_key(self)
            if key in listed
            or name in section.given_keys
            or getattr(section, name) != self.origin.values.get(key, default_of(section, name))
        )

    def _check(self) -> None:
        if self.task.data is not None:
            raise UserError("task.data is for the tasks of a multi-task run. Set data.* instead.")
        if self.lora.rank is None and self.lora != LoraConfig():
            raise UserError("lora.alpha and lora.targets need a lora.rank, such as 8.")
        for name in self.tasks:
            if not name.isidentifier():
                raise UserError(f"tasks.{name}: name a task with letters, digits and underscores.")


def _weighted(entries: tuple[str, ...], key: str, example: str) -> dict[str, float]:
    """From entries such as `name:0.5`."""
    found = dict[str, float]()
    for entry in entries:
        name, _, number = entry.rpartition(":")
        if not (name and re.fullmatch(r"\d*\.?\d+", number) and float(number)) or name in found:
            raise UserError(
                f"{key} has {entry!r}. Give each once, with a number above 0, as in {example}."
            )
        found[name] = float(number)
    return found


def named_tasks(config: Config) -> Mapping[str, TaskConfig]:
    """The tasks of a multi-task run, or else the one task under the name of its kind."""
    return config.tasks or {config.task.kind: config.task}


def with_origin(config: Config, origin: Origin) -> Config:
    """`config`, of which the user chose only what `origin` says."""
    return dataclasses.replace(config, origin=origin._replace(values=keys_of(config)))


def filled_in(config: Config, **sections: Any) -> Config:
    """Like `dataclasses.replace`, for changes that are ours and not the user's."""
    origin = config.origin._replace(chosen=config.chosen_keys())
    return with_origin(dataclasses.replace(config, **sections), origin)


def with_tasks(config: Config, tasks: Mapping[str, TaskConfig]) -> Config:
    """The reverse of `named_tasks`."""
    if config.tasks:
        return filled_in(config, tasks=tasks)
    return filled_in(config, task=next(iter(tasks.values())))


def replace_keys(config: Config, section: str, **values: Any) -> Config:
    return filled_in(config, **{section: dataclasses.replace(getattr(config, section), **values)})
