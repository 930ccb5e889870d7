"""One part against a baseline, from its audit to a verdict: two studies, and longer texts."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

import tomli_w
from etils import epath

from attn_jax import notices
from attn_jax.config.loading import load_config, parse_overrides
from attn_jax.config.study import Variant, study_in
from attn_jax.config.tables import Table, flatten, nested
from attn_jax.data.corpora import python_source
from attn_jax.errors import UserError, suggestion
from attn_jax.models import parts
from attn_jax.parallel import connect, hosts
from attn_jax.runner import auditing, long_texts, study_folder
from attn_jax.runner.progress import Progress
from attn_jax.runner.reporting import report
from attn_jax.runner.sweeping import check_study, run_study
from attn_jax.runner.warm_start import without_data
from attn_jax.storage import PathLike, as_path, write_whole
from attn_jax.tasks.mixture import Mixture
from attn_jax.viz.comparison import Comparison

LANGUAGE_MODEL, PAGE, STUDY = "gpt-micro", "report.html", "study.toml"
RECALL, _TEXT = "recall.study", "text.data"  # beside the variants' folders, whose names are plainer
_BASELINES = {"attention": "softmax", "feed_forward": "dense", "norm": "layer"}
_SEEDS, _RATES = [0, 1, 2], [0.01, 0.025, 0.0625]
_RECALL = {
    "task.pairs": 16,
    "train.steps": 250,
    "train.validate_every": 250,
    "optimizer.learning_rate": 0.01,
}
_HEADER = (
    "# Written by attn-jax compare. To run a changed copy: attn-jax sweep COPY.toml --import ...\n"
)


def compare(name: str, out: PathLike, *overrides: str, baseline: str | None = None) -> Comparison:
    """Tries a part as a language model, at recall and on longer texts, or goes on with that in `out`.

    Args:
        name: Of an attention, a feed-forward layer or a norm; or several with commas, as in a config.
        overrides: `data.path=TEXT` names the text, which is otherwise Python's standard library.
            `model.*` and `mesh.*` change both studies, `task.*` that of recall, and any other key
            that of the language model. `model.options.*` goes to the parts that name it.
        baseline: Another part of the same kind; by default the paper's.
    """
    connect()
    folder, variants = as_path(out), _variants(name, baseline, overrides)
    study_folder.check_is_ours(folder)
    files = _study_files(variants, folder, overrides)
    studies = [study_in(content, Path(file.name)) for file, content in files.items()]
    for file, content in files.items():
        if file.exists() and file.read_bytes() != content:
            raise UserError(
                f"{file} is not the study that this command would run. Give the same name and keys "
                "as before, or choose another --out. A study that you edited runs with attn-jax sweep."
            )
    remarks = _audited(studies[0])
    hosts.on_first_host(lambda: _begin(folder, studies[0][0]))
    places = folder, folder / RECALL
    works = [check_study(study, place) for study, place in zip(studies, places, strict=True)]
    for file, content in files.items():
        hosts.on_first_host(functools.partial(write_whole, file, content))

    progress = Progress(sum(work.runs_left for work in works), is_brief=True)
    for work, file, topic in zip(works, files, ("language model", "recall"), strict=True):
        progress.heading = f"{topic}, "
        swept = run_study(work, progress, is_whole=work is works[0])
        if swept.stopped_by:
            raise Stopped(swept.stopped_by)
        if all(trial.state == "failed" for trial in swept.trials):
            for unused in files if work is works[0] else [file]:  # so that other keys may be given
                hosts.on_first_host(unused.unlink)
            raise UserError(
                f"Every {topic} run failed, the baseline's too. {swept.trials[0].error}"
            )
    language, recall = report(places[0], measure="loss"), report(places[1], measure="accuracy")
    lengths, length = long_texts.compared(folder, language, studies[0][0].config)
    found = Comparison(
        folder=folder,
        language=language,
        recall=recall,
        length=length,
        lengths=lengths,
        audit=remarks,
    )
    hosts.on_first_host(lambda: write_whole(folder / PAGE, found.page().encode()))
    return found


class Stopped(KeyboardInterrupt):
    """A signal has ended a comparison, whose run is saved."""

    def __init__(self, signal: int) -> None:
        super().__init__("Stopped and saved. The same command goes on from there.")
        self.signal = signal


def _variants(name: str, baseline: str | None, overrides: Sequence[str]) -> dict[str, Table]:
    """The keys of each, the baseline first."""
    names = [each.strip() for each in f"{name},{baseline or name}".split(",")]
    kinds = [kind for kind in parts.KINDS if parts.REGISTERED[kind].keys() >= set(names)]
    known = {each for kind in parts.KINDS for each in parts.REGISTERED[kind]}
    for unknown in (each for each in names if each not in known):
        raise UserError(
            f"No part is named {unknown!r}. {suggestion(unknown, known)} If it is your own, first "
            "import the code that registers it: in a command, with --import FILE."
        )
    if len(kinds) != 1:
        raise UserError(
            f"{' and '.join(dict.fromkeys(names))} must be of one kind of part, and only one: an "
            "attention, a feed-forward layer or a norm."
        )
    baseline, given = baseline or _BASELINES[kinds[0]], dict(flatten(parse_overrides(overrides)))
    if baseline == name:
        raise UserError(f"{name} is the baseline. Name another part, or another --baseline.")
    if (key := f"model.{kinds[0]}") in given or "train.seed" in given:
        raise UserError(f"compare sets {key} and train.seed itself. Leave them out.")
    options = {k: value for k, value in given.items() if k.startswith("model.options.")}
    found = {}
    for each in (baseline, name):
        classes = (parts.REGISTERED[kinds[0]][part.strip()] for part in each.split(","))
        takes = {f"model.options.{option}" for part in classes for option in parts.options_of(part)}
        found[each] = {key: each} | {k: value for k, value in options.items() if k in takes}
    for key in options.keys() - found[baseline].keys() - found[name].keys():
        for keys in found.values():  # it is for a part of another kind, or else is refused
            keys[key] = options[key]
    return {each: nested(keys) for each, keys in found.items()}


def _study_files(
    variants: dict[str, Table], folder: epath.Path, overrides: Sequence[str]
) -> dict[epath.Path, bytes]:
    given = dict(flatten(parse_overrides(overrides)))
    given = {k: "none" if v is None else v for k, v in given.items() if "model.options." not in k}
    language = {key: value for key, value in given.items() if not key.startswith("task.")}
    recall = {key: value for key, value in given.items() if re.match(r"(task|model|mesh)\.", key)}
    if "task.kind" in given:
        raise UserError("compare chooses its own tasks. For another task.kind, write a study.")
    if not given.keys() & {"data.path", "data.tfds"}:
        language["data.path"] = str(folder / _TEXT)
    tune = {} if "optimizer.learning_rate" in given else {"tune.optimizer.learning_rate": _RATES}
    tables = {
        folder / STUDY: {"extends": LANGUAGE_MODEL, "seeds": _SEEDS} | nested(language | tune),
        folder / f"{RECALL}.toml": {"extends": "recall", "seeds": _SEEDS}
        | nested(_RECALL | _room_for(recall) | recall),
    }
    return {
        file: (_HEADER + tomli_w.dumps(table | {"variants": variants})).encode()
        for file, table in tables.items()
    }


def _room_for(keys: Table) -> Table:
    """Rows and a vocabulary for a harder recall, since `data.*` and `tokenizer.*` go to the other study."""
    preset, found = load_config("recall"), {}
    if type(pairs := keys.get("task.pairs")) is int:
        found["data.row_length"] = max(preset.data.row_length, 4 * pairs)
    if type(symbols := keys.get("task.symbols")) is int:
        found["tokenizer.size"] = preset.tokenizer.size + symbols - preset.task.symbols
    return found


def _audited(variants: Sequence[Variant]) -> list[str]:
    """Before any text is read, so that a leak is refused at once."""
    remarks = []
    for variant in variants:
        mixture = Mixture(without_data(variant.config))
        if found := auditing.check_parts(mixture):
            failed = [check.detail for check in found.checks if not check.passed]
            said = " ".join([*failed, *found.remarks])
            how = "was let through" if failed else "passed"
            remarks.append(f"{variant.name} {how}. {said}".strip())
    return remarks


def _begin(folder: epath.Path, variant: Variant) -> None:
    """The text is copied, so that another Python can go on with the same."""
    if not (folder / study_folder.MANIFEST).exists():
        study_folder.write(folder, [])
    if (
        variant.config.data.path == str(folder / _TEXT)
        and not (folder / _TEXT / "val.jsonl").exists()
    ):
        notices.say("The text is Python's standard library. For your own, add data.path=FILE.")
        for name, content in python_source.files().items():
            write_whole(folder / _TEXT / name, content)
