"""What each command calls, and prints."""

import dataclasses
import json
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any

import attn_jax as aj
from attn_jax import notices
from attn_jax.cli import printing, process, streams
from attn_jax.cli.plan_text import plan_text
from attn_jax.config import MeshConfig
from attn_jax.config.study import load_study
from attn_jax.data.glossary import read_glossary
from attn_jax.data.pairs import file_pairs
from attn_jax.data.questions import asked_in
from attn_jax.data.text import read_texts
from attn_jax.errors import UserError
from attn_jax.parallel import hosts
from attn_jax.pipelines.pipeline import Options, Pipeline
from attn_jax.pretrained.folder import check_is_no_model_file
from attn_jax.storage import as_path


def train(arguments: Namespace) -> int:
    config = aj.load_config(arguments.config, *arguments.overrides)
    process.give_each_core_a_device(process.devices_for_training(config))
    run = aj.train(config, arguments.out or f"runs/{PurePath(arguments.config).stem}")
    if run.test and hosts.is_first():
        generated = config.data.corpus == "generated" and not (config.data.path or config.data.tfds)
        print(f"Unseen sentences{' of the generated corpus' if generated else ''}:")
        print(*run.examples, printing.scores(run.test), sep="\n")
    return 128 + run.stopped_by if run.stopped_by else 0


def plan(arguments: Namespace) -> int:
    result = aj.runner.plan(
        aj.load_config(arguments.config, *arguments.overrides), tpu=arguments.tpu, gpu=arguments.gpu
    )
    print(json.dumps(dataclasses.asdict(result)) if arguments.json else plan_text(result))
    return 1 if result.fits is False else 0


def check(arguments: Namespace) -> int:
    process.give_each_core_a_device(2)
    result = aj.runner.check(out=arguments.out)
    if hosts.is_first():
        print(
            json.dumps(dataclasses.asdict(result)) if arguments.json else printing.checkup(result)
        )
    return 0 if result.passed else 1


def prepare(arguments: Namespace) -> None:
    from attn_jax.runner.run import prepare_data

    prepare_data(aj.load_config(arguments.config, *arguments.overrides))


def sweep(arguments: Namespace) -> int:
    configs = [variant.config for variant in load_study(arguments.study, *arguments.overrides)]
    process.give_each_core_a_device(min(map(process.devices_for_training, configs)))
    out = arguments.out or f"runs/{PurePath(arguments.study).stem}"
    result = aj.runner.sweep(
        arguments.study, out, *arguments.overrides, shard=arguments.shard, dry_run=arguments.dry_run
    )
    if result.stopped_by:
        return 128 + result.stopped_by
    listing = arguments.dry_run or arguments.shard[1] > 1
    text = printing.trials(result.trials) if listing else str(aj.runner.report(result))
    if hosts.is_first():
        print(text.rstrip())
    failed = [trial for trial in result.trials if trial.state == "failed"]
    for trial in failed:
        notices.say(f"Failed: {trial.variant}, seed {trial.seed}. {trial.error}")
    return 1 if failed else 0


def report(arguments: Namespace) -> None:
    from attn_jax.viz.report import format_of

    format = arguments.format or (format_of(arguments.out) if arguments.out else "text")
    if arguments.out:
        check_is_no_model_file(arguments.out)
    options = {name: getattr(arguments, name) for name in ("baseline", "split", "tokenize")}
    process.give_each_core_a_device()
    result = aj.runner.report(*arguments.folders, **options)
    if arguments.out:
        result.save(arguments.out, format=format)
    else:
        print(result.render(format), end="")


def translate(arguments: Namespace) -> None:
    _prepare_for_lines(arguments)
    model, line, listing = _load(arguments), 1, arguments.n_best is not None
    groups = streams.input_groups(arguments)
    with streams.output_lines(arguments) as write:
        for found in model.translate_groups(
            groups, arguments.n_best if listing else 1, **_options(arguments)
        ):
            write(
                f"{number}\t{score:.4f}\t{text}" if listing else text
                for number, candidates in enumerate(found, line)
                for text, score in candidates
            )
            line += len(found)


def generate(arguments: Namespace) -> None:
    def respond(model: Pipeline, lines: list[str], first: int) -> Iterator[str]:
        texts = model.generate(
            lines, keep_special=arguments.keep_special, first_line=first, **_options(arguments)
        )
        return (printing.generated(text, arguments.json) for text in texts)

    _filter(arguments, respond)


def evaluate(arguments: Namespace) -> None:
    files = [name is not None for name in (arguments.source, arguments.reference, arguments.data)]

    def options() -> dict[str, Any]:
        return _options(arguments) | {"tokenize": arguments.tokenize, "metric": arguments.metric}

    if arguments.split and any(files):
        raise UserError("--split names a part of the model's own data. Give it, or files.")
    if files == [True, True, False] and (arguments.columns or arguments.label):
        raise UserError("--columns and --label are for a table, which --data names.")
    if files == [True, True, False]:
        pairs = list(file_pairs(arguments.source, arguments.reference, encoding=arguments.encoding))
        scores = _load(arguments).evaluate(
            [p[0] for p in pairs], [p[1] for p in pairs], **options()
        )
    elif files in ([False, False, True], [True, False, False]):
        arguments.split_sentences = arguments.split_sentences or None
        table = {name: getattr(arguments, name) for name in ("columns", "label", "encoding")}
        scores = _load(arguments).evaluate_file(
            arguments.data or arguments.source, **table, **options()
        )
    elif any(files):
        raise UserError("Give --source and --reference, or else --data.")
    elif any(value not in (None, False) for name, value in options().items() if name != "task"):
        raise UserError(
            "A split is scored as the model's config says. For other settings, give files."
        )
    else:
        scores = _load(arguments).evaluate_split(arguments.split, task=arguments.task)
    if hosts.is_first():
        print(json.dumps(scores, default=float) if arguments.json else printing.scores(scores))


def classify(arguments: Namespace) -> None:
    def respond(model: Pipeline, lines: list[str], first: int) -> Iterator[str]:
        texts: list[Any] = [text.split("\t", 1) for text in lines]
        found = model.classify(texts, task=arguments.task, first_line=first)
        for text, each in zip(lines, found, strict=True):
            yield printing.prediction(each if text.strip() else None, arguments.json)

    _filter(arguments, respond)


def predict(arguments: Namespace) -> None:
    def respond(model: Pipeline, lines: list[str], first: int) -> Iterator[str]:
        pairs = all(
            task.takes_pairs for name, task in model.tasks.items() if arguments.task in (None, name)
        )
        texts: list[Any] = [
            line.split("\t", 1) if pairs else line for line in lines if line.strip()
        ]
        found = iter(model.predict(texts, task=arguments.task))
        return (
            printing.result(next(found) if line.strip() else None, arguments.json) for line in lines
        )

    _filter(arguments, respond)


def tag(arguments: Namespace) -> None:
    def respond(model: Pipeline, lines: list[str], first: int) -> Iterator[str]:
        texts = [line.split() if arguments.words else line for line in lines]
        return (
            printing.entities(each, arguments.json)
            for each in model.tag(texts, task=arguments.task)
        )

    _filter(arguments, respond)


def answer(arguments: Namespace) -> None:
    context = arguments.context
    if arguments.context_file:
        context = "\n".join(read_texts(arguments.context_file, encoding=arguments.encoding))

    def respond(model: Pipeline, lines: list[str], first: int) -> Iterator[str]:
        pairs = [
            asked_in(line, context, f"line {n}")
            for n, line in enumerate(lines, first)
            if line.strip()
        ]
        questions, contexts = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        found = iter(
            model.answer(questions, contexts, no_answer=arguments.may_abstain, task=arguments.task)
        )
        return (
            printing.answer(next(found) if line.strip() else None, arguments.json) for line in lines
        )

    _filter(arguments, respond)


def embed(arguments: Namespace) -> None:
    _prepare_for_lines(arguments)
    model, line = _load(arguments), 1
    options = {name: getattr(arguments, name) for name in ("pooling", "prompt", "task")}
    with streams.output_vectors(arguments, model.embed([], **options).shape[1]) as write:
        for lines in streams.input_groups(arguments):
            write(model.embed(lines, first_line=line, **options))
            line += len(lines)


def fill_mask(arguments: Namespace) -> None:
    streams.check_files(arguments)
    model = _load(arguments)
    lines = (text for group in streams.input_groups(arguments) for text in group)
    with streams.output_lines(arguments) as write:
        for line, text in enumerate(lines, 1):
            try:
                guesses = (
                    model.fill_mask(text, top_k=arguments.top_k, task=arguments.task)
                    if text.strip()
                    else []
                )
            except UserError as error:
                raise UserError(f"line {line}: {error}") from None
            write([printing.guesses(guesses, arguments.json)])


def attention(arguments: Namespace) -> None:
    model, text, target = _load(arguments), arguments.text, arguments.target
    if target is not None and not model.config.model.decoder_layers:
        text, target = (text, target), None
    found = model.attention(text, target, **_options(arguments))
    found = found.merge_words() if arguments.words else found
    if hosts.is_first():
        found.save(arguments.out, kind=arguments.kind, layer=arguments.layer, head=arguments.head)
        if found.output is not None:
            print(found.output)


def export(arguments: Namespace) -> None:
    _load(arguments).save(arguments.out, format=arguments.format)


def _prepare_for_lines(arguments: Namespace) -> None:
    if streams.is_bulk(arguments.input) and arguments.fsdp == arguments.tensor == 1:
        process.give_each_core_a_device()
    streams.check_files(arguments)


def _filter(
    arguments: Namespace, respond: Callable[[Pipeline, list[str], int], Iterable[str]]
) -> None:
    """A line out for each line in. `respond` gets a group of lines, and the number of its first."""
    _prepare_for_lines(arguments)
    model, line = _load(arguments), 1
    with streams.output_lines(arguments) as write:
        for lines in streams.input_groups(arguments):
            write(respond(model, lines, line))
            line += len(lines)


def _load(arguments: Namespace) -> Pipeline:
    for name in getattr(arguments, "models", [])[1:]:
        if not as_path(name).is_dir() and (as_path(name).exists() or "/" not in name):
            raise UserError(
                f"{name} is no model for an ensemble. Text comes from standard input, or from a "
                "file that a flag names: see --help."
            )
    model = aj.load(
        getattr(arguments, "models", None) or arguments.model,
        checkpoint=arguments.checkpoint,
        average=arguments.average,
        mesh=MeshConfig(fsdp=arguments.fsdp, tensor=arguments.tensor),
        dtype=arguments.dtype,
        weights=arguments.weights,
    )
    if getattr(arguments, "glossary", None):
        train = model.config.train
        # An import's languages are only the config's defaults.
        own = (
            model.config.data.directions[0]
            if (train.steps or train.epochs or train.minutes) and not model.config.data.pairs
            else (None, None)
        )
        languages = arguments.source_language or own[0], arguments.to or own[1]
        arguments.terms = read_glossary(
            arguments.glossary, *languages, encoding=getattr(arguments, "encoding", None)
        )
    if shortlist := getattr(arguments, "shortlist", None):
        return model.with_shortlist(
            read_texts(shortlist, encoding=getattr(arguments, "encoding", None))
        )
    return model


def _options(arguments: Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name in Options.__annotations__}
    given["glossary"] = getattr(arguments, "terms", arguments.glossary)  # which `_load` has read
    return given | {"source": arguments.source_language}  # `evaluate --source` is a file
