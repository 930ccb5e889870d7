"""What each command calls, and prints."""

import contextlib
import dataclasses
import itertools
import json
import textwrap
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import attn_jax as aj
from attn_jax import notices
from attn_jax.cli import printing, process, streams
from attn_jax.cli.plan_text import plan_text
from attn_jax.config import MeshConfig
from attn_jax.config.study import folder_name, load_study
from attn_jax.data.examples.dialogues import said_in
from attn_jax.data.examples.glossary import read_glossary
from attn_jax.data.examples.pairs import file_pairs
from attn_jax.data.examples.questions import asked_in
from attn_jax.data.files.text import read_texts
from attn_jax.errors import UserError
from attn_jax.inference.predictor import Rehearsed
from attn_jax.parallel import hosts
from attn_jax.pipelines.options import Options
from attn_jax.pipelines.pipeline import Pipeline
from attn_jax.storage import as_path
from attn_jax.viz import canvas

Respond = Callable[[Pipeline, list[str], Sequence[int]], Iterable[Any]]
"""From a model, a group of lines and their numbers, to the results."""
_COMMON = ("task", "too_long")  # what every method that reads a text takes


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


def audit(arguments: Namespace) -> int:
    result = aj.audit(aj.load_config(arguments.config, *arguments.overrides))
    print(json.dumps(dataclasses.asdict(result)) if arguments.json else result)
    return 0 if result.passed else 1


def check(arguments: Namespace) -> int:
    process.give_each_core_a_device(2)
    result = aj.runner.check(out=arguments.out)
    if hosts.is_first():
        print(
            json.dumps(dataclasses.asdict(result)) if arguments.json else printing.checkup(result)
        )
    return 0 if result.passed else 1


def prepare(arguments: Namespace) -> None:
    from attn_jax.runner.opening import prepare_data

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


def compare(arguments: Namespace) -> int:
    from attn_jax.runner import comparing

    out = arguments.out or f"runs/{folder_name(arguments.name)}"
    config = aj.load_config(comparing.LANGUAGE_MODEL, *arguments.overrides)
    process.give_each_core_a_device(process.devices_for_training(config))
    try:
        result = aj.runner.compare(
            arguments.name, out, *arguments.overrides, baseline=arguments.baseline
        )
    except comparing.Stopped as stop:
        notices.say(str(stop))
        return 128 + stop.signal
    if hosts.is_first():
        print(*(textwrap.fill(each, 100) for each in result.sentences()), sep="\n\n")
        page, study = (f"{out.rstrip('/')}/{name}" for name in (comparing.PAGE, comparing.STUDY))
        print(f"\nThe page is {page}. To scale this up, edit a copy of {study}, and sweep that.")
    return 0


def report(arguments: Namespace) -> None:
    from attn_jax.viz.report import format_of

    format = arguments.format or (format_of(arguments.out) if arguments.out else "text")
    options = _pick(arguments, "baseline", "measure", "split", "tokenize")
    process.give_each_core_a_device()
    result = aj.runner.report(*arguments.folders, **options)
    if arguments.out:
        result.save(arguments.out, format=format)
    else:
        print(result.render(format), end="")


def translate(arguments: Namespace) -> None:
    listing = arguments.n_best is not None

    def respond(model: Pipeline, lines: list[str], numbers: Sequence[int]) -> Iterator[str]:
        found = model.n_best(lines, arguments.n_best if listing else 1, **_options(arguments))
        return (
            f"{number}\t{score:.4f}\t{text}" if listing else text
            for number, candidates in zip(numbers, found, strict=True)
            for text, score in candidates
        )

    _filter(arguments, respond)


def generate(arguments: Namespace) -> None:
    def respond(model: Pipeline, lines: list[str], numbers: Sequence[int]) -> Iterator[str]:
        texts = model.generate(lines, keep_special=arguments.keep_special, **_options(arguments))
        return (printing.generated(text, arguments.json) for text in texts)

    def replies(model: Pipeline, lines: list[str], numbers: Sequence[int]) -> list[str]:
        start = [{"role": "system", "content": arguments.system}] * bool(arguments.system)
        chats = [start + said_in(line, f"line {n}") for n, line in zip(numbers, lines, strict=True)]
        return model.generate(chats, keep_special=arguments.keep_special, **_options(arguments))

    if arguments.chat:
        _filter_without_blanks(
            arguments, replies, lambda text, as_json: printing.generated(text or "", as_json)
        )
    elif arguments.system:
        raise UserError("--system is a message of a conversation. Add --chat.")
    else:
        _filter(arguments, respond)


def evaluate(arguments: Namespace) -> None:
    files = [name is not None for name in (arguments.source, arguments.reference, arguments.data)]
    table = _pick(arguments, "columns", "label", "classes")
    table["no_answer"] = arguments.may_abstain

    def options() -> dict[str, Any]:
        return _options(arguments) | _pick(arguments, "tokenize", "metric")

    if arguments.split and any(files):
        raise UserError("--split names a part of the model's own data. Give it, or files.")
    if arguments.data is None and any(value is not None for value in table.values()):
        raise UserError("--columns, --label, --classes and --may-abstain go with --data.")
    if arguments.out:
        canvas.picture_format(arguments.out)
    if arguments.length or arguments.by_position:
        unused = options() | table | {"source": arguments.source, "reference": arguments.reference}
        return _evaluate_lengths(arguments, [name for name, v in unused.items() if v is not None])
    if files == [True, True, False]:
        pairs = list(file_pairs(arguments.source, arguments.reference, encoding=arguments.encoding))
        scores = _load(arguments).evaluate(
            [p[0] for p in pairs], [p[1] for p in pairs], **options()
        )
    elif files == [False, False, True]:
        scores = _load(arguments).evaluate_file(
            arguments.data, encoding=arguments.encoding, **table, **options()
        )
    elif any(files):
        raise UserError("Give --source and --reference, or else --data.")
    elif {name for name, value in options().items() if value is not None} - {*_COMMON}:
        raise UserError(
            "A split is scored as the model's config says. For other settings, give files."
        )
    else:
        scores = _load(arguments).evaluate_split(arguments.split, **_pick(arguments, *_COMMON))
    if hosts.is_first():
        print(json.dumps(scores, default=float) if arguments.json else printing.scores(scores))
    if arguments.out and "confusion" not in scores:
        raise UserError(
            "--out draws a classifier's confusion matrix, or --by-position. Leave it out."
        )
    if arguments.out and hosts.is_first():
        scores["confusion"].save(arguments.out)


def _evaluate_lengths(arguments: Namespace, options: Sequence[str]) -> None:
    if unused := [name for name in options if name not in ("task", "columns")]:
        raise UserError(
            f"Scoring by length takes no --{unused[0].replace('_', '-')}. Leave it out."
        )
    if arguments.out and not arguments.by_position:
        raise UserError("--out is for the picture of --by-position. Add that, or leave it out.")
    model, given = _load(arguments), _pick(arguments, "split", "columns", "encoding", "task")
    lengths = arguments.length or [model.config.data.row_length]
    found = model.evaluate_lengths(lengths, arguments.data, **given)
    if hosts.is_first():
        print(printing.by_length(found, arguments.by_position, arguments.json))
        if arguments.out:
            found.save(arguments.out)


def classify(arguments: Namespace) -> None:
    def results(model: Pipeline, lines: list[str], numbers: Sequence[int]) -> list[Any]:
        texts: list[Any] = lines if arguments.labels else [line.split("\t", 1) for line in lines]
        return model.classify(texts, **_pick(arguments, "labels", "hypothesis", *_COMMON))

    _filter_without_blanks(arguments, results, printing.prediction)


def predict(arguments: Namespace) -> None:
    def results(model: Pipeline, lines: list[str], numbers: Sequence[int]) -> list[Any]:
        pairs = all(
            task.takes_pairs for name, task in model.tasks.items() if arguments.task in (None, name)
        )
        texts: list[Any] = [line.split("\t", 1) if pairs else line for line in lines]
        return model.predict(texts, **_pick(arguments, *_COMMON))

    _filter_without_blanks(arguments, results, printing.result)


def tag(arguments: Namespace) -> None:
    def respond(model: Pipeline, lines: list[str], numbers: Sequence[int]) -> Iterator[str]:
        texts = [line.split() if arguments.words else line for line in lines]
        found = model.tag(texts, **_pick(arguments, *_COMMON))
        return (printing.entities(each, arguments.json) for each in found)

    _filter(arguments, respond)


def answer(arguments: Namespace) -> None:
    context = arguments.context
    if arguments.context_file:
        context = "\n".join(read_texts(arguments.context_file, encoding=arguments.encoding))

    def results(model: Pipeline, lines: list[str], numbers: Sequence[int]) -> list[Any]:
        pairs = [
            asked_in(line, context, f"line {n}") for n, line in zip(numbers, lines, strict=True)
        ]
        questions, contexts = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        options = _pick(arguments, *_COMMON)
        return model.answer(questions, contexts, no_answer=arguments.may_abstain, **options)

    _filter_without_blanks(arguments, results, printing.answer)


def embed(arguments: Namespace) -> None:
    def respond(model: Pipeline, lines: list[str], numbers: Sequence[int]) -> Any:
        return model.embed(lines, **_pick(arguments, "pooling", "prompt", *_COMMON))

    model = _load_for_lines(arguments)
    with streams.output_vectors(arguments, respond(model, [], []).shape[1]) as write:
        for vectors in _responses(arguments, model, respond):
            write(vectors)


def fill_mask(arguments: Namespace) -> None:
    def guesses(model: Pipeline, line: str, number: int) -> list[Any]:
        try:
            return model.numbered([number]).fill_mask(line, **_pick(arguments, "top_k", *_COMMON))
        except UserError as error:
            raise UserError(f"line {number}: {error}") from None

    def respond(model: Pipeline, lines: list[str], numbers: Sequence[int]) -> Iterator[str]:
        for line, number in zip(lines, numbers, strict=True):
            found = guesses(model, line, number) if line.strip() else []
            yield printing.guesses(found, arguments.json)

    _filter(arguments, respond)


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
    _load(arguments).save(arguments.out, format=arguments.format, task=arguments.task)


def _load_for_lines(arguments: Namespace) -> Pipeline:
    if streams.is_bulk(arguments.input) and arguments.fsdp == arguments.tensor == 1:
        process.give_each_core_a_device()
    streams.check_input(arguments)
    return _load(arguments)


def _filter(arguments: Namespace, respond: Respond) -> None:
    """A line out for each line in."""
    model = _load_for_lines(arguments)
    with streams.output_lines(arguments) as write:
        for lines in _responses(arguments, model, respond):
            write(lines)


def _responses(arguments: Namespace, model: Pipeline, respond: Respond) -> Iterator[Any]:
    """A file's long lines are checked first, so that a refusal of one does not come after hours."""
    ahead = streams.numbered_groups(arguments) if streams.is_rereadable(arguments.input) else ()
    surely_fits = model.config.model.max_length // 4  # bytes
    for lines, numbers in itertools.islice(ahead, 1, None):
        numbered = zip(numbers, lines, strict=True)
        if long := {n: line for n, line in numbered if len(line.encode()) > surely_fits}:
            with contextlib.suppress(Rehearsed):
                list(respond(model.numbered([*long], rehearses=True), [*long.values()], [*long]))
    for lines, numbers in streams.numbered_groups(arguments):
        yield respond(model.numbered(numbers), lines, numbers)


def _filter_without_blanks(
    arguments: Namespace,
    results: Respond,
    shown: Callable[[Any, bool], str],
) -> None:
    """As `_filter`, where a blank line does not go to the model, and its result is None."""

    def respond(model: Pipeline, lines: list[str], numbers: Sequence[int]) -> Iterator[str]:
        kept = {n: line for n, line in zip(numbers, lines, strict=True) if line.strip()}
        found = iter(results(model.numbered([*kept]), [*kept.values()], [*kept]))
        return (shown(next(found) if n in kept else None, arguments.json) for n in numbers)

    _filter(arguments, respond)


def _load(arguments: Namespace) -> Pipeline:
    if (encoding := getattr(arguments, "encoding", None)) and not streams.files_read(arguments):
        raise UserError("--encoding is for a file or for standard input, and this reads neither.")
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
            if train.lengths and not model.config.data.pairs
            else (None, None)
        )
        languages = arguments.source_language or own[0], arguments.to or own[1]
        arguments.terms = read_glossary(arguments.glossary, *languages, encoding=encoding)
    if shortlist := getattr(arguments, "shortlist", None):
        return model.with_shortlist(read_texts(shortlist, encoding=encoding))
    return model


def _pick(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


def _options(arguments: Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name in Options.__annotations__}
    given["glossary"] = getattr(arguments, "terms", arguments.glossary)  # which `_load` has read
    return given | {"source": arguments.source_language}  # `evaluate --source` is a file
