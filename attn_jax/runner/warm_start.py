"""A run that starts from another model, or from word vectors."""

import dataclasses
import hashlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from attn_jax import notices
from attn_jax.config import Config, ModelConfig, TaskConfig, TokenizerConfig
from attn_jax.config.checks import Trait, default_of, hints, keys_of, keys_with
from attn_jax.config.schema import TABLES, filled_in, named_tasks, replace_keys, with_tasks
from attn_jax.data import Tokenizer
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.data.tokenizers.vectors import with_vectors
from attn_jax.errors import UserError
from attn_jax.models import lora, named_weights
from attn_jax.models.parts import options_of, parts_of
from attn_jax.models.weights import Weights
from attn_jax.parallel import hosts
from attn_jax.pipelines import Pipeline
from attn_jax.pipelines.loading import shape_of
from attn_jax.runner import unread
from attn_jax.runner.record import spelled
from attn_jax.tasks.base import task_class
from attn_jax.tasks.mixture import Mixture


def inherit(config: Config, parent: Config) -> Config:
    """`config` with its parent's shape, and with its other settings where this run has only defaults."""
    chosen, tasks = config.chosen_keys(or_stored=True), named_tasks(config)
    kinds = [task_class(task.kind) for task in tasks.values()]
    needs_decoder = any(kind.needs_decoder for kind in kinds)
    if needs_decoder and not parent.model.decoder_layers and not _is_causal(parent):
        raise UserError(f"init={config.init} is an encoder alone, and this task needs a decoder.")
    if _is_causal(parent) != _is_causal(config):
        what = (
            "a causal model. Set task.kind=causal_lm"
            if _is_causal(parent)
            else "no causal model, as GPT-2 is"
        )
        raise UserError(f"init={config.init} is {what}.")
    if config.lora.rank and config.tokenizer.vectors:
        raise UserError(
            "With lora.rank the embeddings stay those of init. Unset tokenizer.vectors."
        )
    own = keys_with(Trait.OWN, ModelConfig) + [
        key for key in keys_with(Trait.OWN_IF_SET, ModelConfig) if f"model.{key}" in chosen
    ]
    if parent.model.family and not parent.model.dropout:
        # Such a model leans on a few huge activations, so a preset's dropout would wreck it.
        own = [key for key in own if not key.endswith("dropout") or f"model.{key}" in chosen]
    own += ["decoder_layers"] * (not needs_decoder and not config.model.decoder_layers)
    # A stored config may name the vocabulary of a preset, which its run never used.
    idle = config.origin.stored - config.chosen_keys()
    vocabulary = ["vectors", *(key for key in hints(TokenizerConfig) if f"tokenizer.{key}" in idle)]
    model = _with_own(parent.model, config.model, own)
    options = {**_options_kept(parent.model, model), **config.model.options}
    embed = dataclasses.replace(
        config.embed, prompts={**parent.embed.prompts, **config.embed.prompts}
    )
    inherited = filled_in(
        config,
        model=dataclasses.replace(model, options=options),
        tokenizer=_with_own(parent.tokenizer, config.tokenizer, vocabulary),
        decode=_laid_over(config.decode, parent.decode, "decode", chosen),
        embed=_laid_over(embed, parent.embed, "embed", chosen),
    )
    _check_agrees(config, inherited)
    for name in tasks:
        inherited = _with_task_like(inherited, name, parent, chosen)
    return inherited


def _with_own(parents: Any, own: Any, keys: Iterable[str]) -> Any:
    return dataclasses.replace(parents, **{key: getattr(own, key) for key in keys})


def _options_kept(parent: ModelConfig, model: ModelConfig) -> dict[str, Any]:
    """The parent's options for those of its parts that `model` has too."""
    if not parent.options:
        return {}
    kept = set(parts_of(parent).values()) & set(parts_of(model).values())
    named = {name for part in kept for name in options_of(part)}
    return {name: value for name, value in parent.options.items() if name in named}


def _check_agrees(config: Config, inherited: Config) -> None:
    """Refuses a shape or a vocabulary that the user chose, and that `init` would overrule."""
    mine, theirs = keys_of(config), keys_of(inherited)
    chosen = config.chosen_keys(or_stored=True).difference(TABLES)
    clashes = [
        f"{key}={spelled(theirs[key])}, not {spelled(value)}"
        for key, value in mine.items()
        if key in chosen
        and value != theirs[key]
        and (key, value) not in (("model.vocab_size", None), ("tokenizer.path", config.init))
    ]
    if clashes:
        raise UserError(
            f"init={config.init} has {'; '.join(clashes)}. A run takes its shape and its "
            "vocabulary from init, so leave that out."
        )


def _is_causal(config: Config) -> bool:
    kinds = [task_class(task.kind) for task in named_tasks(config).values() if task.kind != "none"]
    # A shape that is read for a plan has no task.
    return not (any(kind.needs_encoder for kind in kinds) if kinds else config.model.encoder_layers)


def _laid_over(
    own: Any, parents: Any, section: str, chosen: Collection[str], keys: Iterable[str] = ()
) -> Any:
    """`own` with the parent's values, of `keys` or of all, where it has defaults that nobody chose."""
    taken = {
        key: getattr(parents, key)
        for key in set(keys or hints(type(own))) - set(keys_with(Trait.OWN, own))
        if getattr(own, key) == default_of(own, key) and f"{section}.{key}" not in chosen
    }
    return dataclasses.replace(own, **taken)


def _with_task_like(config: Config, name: str, parent: Config, chosen: Collection[str]) -> Config:
    """The task gets the form of the parent's head, and a task of the same kind its form of input."""
    task, parents = named_tasks(config)[name], named_tasks(parent)
    twin = parents[min(parents, key=lambda n: (parents[n].kind != task.kind, n != name))]
    section = f"tasks.{name}" if config.tasks else "task"
    task = _laid_over(task, twin, section, chosen, ("pooling", "pooler_activation", "head_norm"))
    if twin.kind == task.kind:
        shared = task.data or config.data
        chosen = {key.removeprefix(f"{section}.") for key in chosen}
        data = _laid_over(
            shared,
            twin.data or parent.data,
            "data",
            chosen,
            ("prefix", "special_tokens", "chat_template"),
        )
        if not config.tasks:
            config = filled_in(config, data=data)
        elif data != shared:
            task = dataclasses.replace(task, data=data)
    return with_tasks(config, {**named_tasks(config), name: task})


def checksum_of(parent: Pipeline) -> str:
    """Of its weights, by which runs that began from the same model know each other."""
    checksum = hashlib.sha256()
    for _, weight in sorted(named_weights(parent.model).items()):
        checksum.update(np.ascontiguousarray(hosts.to_host(weight), "<f4").data)
    return checksum.hexdigest()


def first_weights(mixture: Mixture, tokenizer: Tokenizer, parent: Pipeline | None) -> Weights:
    """The weights that do not start at random."""
    given = {} if parent is None else _inherited(mixture, parent)
    config = mixture.config
    if config.tokenizer.vectors is not None:
        names = {"embedding.table", "target_embedding.table"} & named_weights(
            mixture.skeleton
        ).keys()
        for name in sorted(names - given.keys()):
            key = jax.random.key(config.train.seed)
            given[name] = np.asarray(
                jax.jit(lambda key, n=name: mixture.random_weights(key)[n])(key)
            )
        for name in sorted(names):
            given[name] = with_vectors(
                given[name], config.tokenizer.vectors, tokenizer, encoding=config.data.encoding
            )
    return given


def sources_in(parent: Pipeline, mixture: Mixture) -> dict[str, str]:
    """For each weight that the parent has a twin of, the name of that."""
    return {name: source for name, source, places in _twins(parent, mixture) if places is None}


def _twins(parent: Pipeline, mixture: Mixture) -> Iterator[tuple[str, str, list[int] | None]]:
    """With the places of this run's labels in a classifier of the parent's that orders them otherwise."""
    theirs, parents = named_weights(parent.model), named_tasks(parent.config)
    sources = dict[str, list[tuple[str, list[int] | None]]]()
    for head, layer in mixture.skeleton.heads.items():
        for part in named_weights(layer):
            found = _head_sources(head, part, mixture.tasks[head].settings, parents)
            sources[f"heads.{head}.{part}".rstrip(".")] = [
                (f"heads.{name}".rstrip("."), places) for name, places in found
            ]
    for name, weight in named_weights(mixture.skeleton).items():
        for source, places in sources.get(name, [(name, None)]):
            axes = slice(None if places is None else -1)
            if source in theirs and theirs[source].shape[axes] == weight.shape[axes]:
                yield name, source, places
                break


def _inherited(mixture: Mixture, parent: Pipeline) -> Weights:
    theirs, given, used = hosts.to_host(named_weights(parent.model)), {}, set()
    shapes = [name for name in named_weights(mixture.skeleton) if not lora.is_adapter(name)]
    for name, source, places in _twins(parent, mixture):
        given[name] = theirs[source] if places is None else theirs[source][..., places]
        used.add(source)

    def listing(title: str, names: Iterable[str], whole: Iterable[str]) -> str:
        return (
            f" {title}: {', '.join(found)}." if (found := _shortest(set(names), set(whole))) else ""
        )

    notices.say(
        f"Starting from {mixture.config.init}."
        + listing("New", set(shapes) - given.keys(), shapes)
        + listing(
            "Left behind, since this run has no place of their shape", theirs.keys() - used, theirs
        )
    )
    return given


def _shortest(names: set[str], whole: set[str]) -> list[str]:
    """Each part of a model all of whose weights are among `names`, in place of those."""

    def prefixes(name: str) -> list[str]:
        return list(itertools.accumulate(name.split("."), "{}.{}".format))

    mixed = {"heads", *(prefix for name in whole - names for prefix in prefixes(name))}
    return sorted({next(p for p in prefixes(name) if p not in mixed) for name in names})


def _head_sources(
    head: str, part: str, task: TaskConfig, parents: Mapping[str, TaskConfig]
) -> list[tuple[str, list[int] | None]]:
    """Where a head's weight may come from: a head of its kind or name, or BERT's pre-trained pooler."""
    alike = [name for name in sorted(parents, key=head.__ne__) if parents[name].kind == task.kind]
    alike += [head] * (head in parents)
    if part.startswith("classifier."):
        same = [(name, None) for name in alike if parents[name].labels == task.labels]
        among = [(name, _places(task.labels, parents[name].labels)) for name in alike]
        found = [*same, *((name, places) for name, places in among if places)]
        return [(f"{name}.{part}", places) for name, places in found]
    sources = [f"{name}.{part}" for name in alike]
    if part.startswith("pooler."):
        sources += [f"{name}.next_sentence.{part}" for name in parents]
    if task.head_norm and part.startswith(("pooler.", "transform.", "norm.")):
        # ModernBERT's heads all begin with the one hidden layer that it was pre-trained with.
        spellings = [part.replace("pooler", "transform"), part.replace("transform", "pooler")]
        sources += [
            f"{name}.{each}" for name in parents if parents[name].head_norm for each in spellings
        ]
    elif part.startswith("pooler."):
        sources += [f"{name}.{part}" for name in parents]
    return [(source, None) for source in sources]


def _places(labels: Sequence[str], theirs: Sequence[str]) -> list[int]:
    """Of each label among theirs, if all are there. MNLI models spell theirs in capitals."""
    for spell in (str, str.casefold):
        places = {spell(label): place for place, label in enumerate(theirs)}
        if len(places.keys() & map(spell, labels)) == len(labels):
            return [places[spell(label)] for label in labels]
    return []


def without_data(config: Config) -> Config:
    """`config` with what a run would fill in, as far as that is known before its data is read."""
    size = config.tokenizer.size
    if config.init is not None:
        config = inherit(config, shape_of(config.init))
    elif config.tokenizer.path is not None:
        size = load_tokenizer(config.tokenizer.path).size
    unread.check_keys(config)
    return replace_keys(config, "model", vocab_size=config.model.vocab_size or size)
