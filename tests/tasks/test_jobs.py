"""Tagging, answering, regression, multi-label and contrastive tasks, all learned in one run."""

import collections
import dataclasses
import io
import json
import random
import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import attn_jax as aj
from attn_jax.data.batching.sequences import Sequences
from attn_jax.inference.batches import per_example
from attn_jax.tasks.metrics.measures import answer_scores
from attn_jax.tasks.mixture import Mixture
from tests.helpers import assert_same_weights, finish, losses_of, start, write_lines
from tests.pretrained.oracle import seqeval, sklearn

pytestmark = pytest.mark.xdist_group("jobs")
PEOPLE, PLACES = ["Ann", "Bob Lee", "Zoë", "Kim Park"], ["Rome", "New York", "Oslo", "Lima"]
FILLERS = ["we", "saw", "it", "so", "then", "😀"]
COLOURS = {
    "red": "rot",
    "blue": "blau",
    "green": "grün",
    "black": "schwarz",
    "white": "weiß",
    "grey": "grau",
}
KINDS = {
    "names": "tagging",
    "asked": "answering",
    "stars": "regression",
    "topics": "multi_label",
    "alike": "contrastive",
}


def filler(rng, most=3):
    return rng.choices(FILLERS, k=rng.randint(1, most))


def tagged(rng):
    words = filler(rng, 25) if rng.random() < 0.2 else []  # a window need not have a name
    tags = ["O"] * len(words)
    for _ in range(0 if words else rng.choice([1, 2, 6])):  # the longest need several windows
        kind, names = rng.choice([("PER", PEOPLE), ("LOC", PLACES)])
        before, name = filler(rng), rng.choice(names).split()
        words += before + name
        tags += ["O"] * len(before) + [f"B-{kind}"] + [f"I-{kind}"] * (len(name) - 1)
    return {"tokens": words, "tags": tags}


def asked(rng):
    before, place = " ".join(filler(rng, rng.choice([3, 3, 20]))), rng.choice([*PLACES, ""])
    answers = {"text": [place] * bool(place), "answer_start": [len(before) + 1] * bool(place)}
    return {
        "question": "Where?",
        "context": " ".join([before, place, *filler(rng)]),
        "answers": answers,
    }


def coloured(rng, count):
    colours = rng.sample(sorted(COLOURS), count)
    return " ".join(rng.sample(words := colours + filler(rng), len(words))), colours


def row(name, rng):
    text, colours = coloured(rng, 1 if name == "alike" else rng.randint(0, 2))
    if name == "alike":
        return [text, " ".join([COLOURS[colours[0]], *filler(rng)])]
    values = {"stars": sum(len(colour) - 2.5 for colour in colours), "topics": colours}
    return (
        {"text": text, "label": values[name]}
        if name in values
        else {"names": tagged, "asked": asked}[name](rng)
    )


def rows(name, split):
    rng = random.Random(name + split)
    return [row(name, rng) for _ in range(400 if split == "train" else 40)]


def settings(data):
    keys = ["model.encoder_layers=1", "model.d_model=32", "model.d_ff=64", "model.max_length=32"]
    keys += ["model.dtype=float32", "model.dropout=0", "tokenizer.size=420", "data.row_length=32"]
    keys += ["train.batch_tokens=256", "train.steps=320", "train.log_every=2"]
    keys += ["optimizer.learning_rate=0.01", "optimizer.warmup_steps=20"]
    keys += [
        "tasks.stars.pooling=mean",
        "tasks.topics.pooling=mean",
        "tasks.topics.weight=4",
        "tasks.stars.weight=0.3",
    ]
    return keys + [
        f"tasks.{n}.{key}"
        for n, kind in KINDS.items()
        for key in (f"kind={kind}", f"data.path={data / n}")
    ]


def write_data(folder):
    for name in KINDS:
        for split in ("train", "val"):
            write_lines(folder / name / f"{split}.jsonl", map(json.dumps, rows(name, split)))
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("jobs"))


@pytest.fixture(scope="module")
def run(data):
    return aj.train(
        aj.load_config("bert-tiny", *settings(data), "train.validate_every=0"), data / "run"
    ).folder


@pytest.fixture(scope="module")
def model(run):
    return aj.load(run)


@pytest.fixture(scope="module")
def prepared(model):
    return Mixture(model.config).prepared(model.tokenizer).tasks


def noisy(model, amount):
    """A worse model, whose mistakes tell one measure from another."""
    rng, copy = np.random.default_rng(0), model.without_heads([])
    copy.model = jax.tree.map(lambda w: np.float32(w + rng.normal(0, amount, w.shape)), model.model)
    return copy


def loss_of(model, task, batch):
    (loss,) = jax.jit(lambda m, b: task.losses(m, b, None))(model.model, batch).values()
    return float(loss.total / loss.weight)


def prepare(model, kind, path, *keys):
    config = aj.load_config(
        "bert-tiny", f"task.kind={kind}", f"data.path={path}", "data.row_length=32", *keys
    )
    return Mixture(config).prepared(model.tokenizer).tasks[kind]


@pytest.mark.long
def test_each_task_learns(model):
    scores = {name: model.evaluate_split(task=name) for name in KINDS}
    assert scores["names"]["f1"] > 0.95
    assert min(scores["asked"]["answerable_f1"], scores["asked"]["unanswerable_f1"]) > 90
    assert scores["stars"]["pearson"] > 0.9
    assert scores["topics"]["macro_f1"] > 0.9
    english, german = (
        model.embed([f"so {c}" for c in side], pooling="model")
        for side in (COLOURS, COLOURS.values())
    )
    assert (english @ german.T).argmax(axis=1).tolist() == list(range(len(COLOURS)))


@pytest.mark.parametrize("name", ["names", "asked", "stars", "topics"])
def test_the_loss_on_packed_rows_is_that_of_the_examples_apart(model, prepared, name):
    task, worse = prepared[name], noisy(model, 0.1)
    found = loss_of(worse, task, task.batch(np.arange(task.rows_per_epoch())))
    assert found == pytest.approx(worse.evaluate_split("train", task=name)["loss"], rel=1e-3)
    assert jax.tree.map(np.shape, task.blank()) == jax.tree.map(np.shape, task.batch(np.arange(1)))


def test_entity_scores_are_seqevals(model):
    worse, sentences = noisy(model, 0.15), rows("names", "val")
    guesses = [["O"] * len(each["tags"]) for each in sentences]
    for tags, found in zip(guesses, worse.tag([each["tokens"] for each in sentences]), strict=True):
        for _, label, first, end, _ in found:
            tags[first:end] = [f"B-{label}"] + [f"I-{label}"] * (end - first - 1)
    report = seqeval.classification_report(
        [each["tags"] for each in sentences], guesses, output_dict=True
    )
    scores, micro = worse.evaluate_split(task="names"), report["micro avg"]
    assert 0.1 < scores["f1"] < 0.95
    expected = [
        micro["precision"],
        micro["recall"],
        *(report[k]["f1-score"] for k in ("micro avg", "LOC", "PER")),
    ]
    assert_allclose(
        [scores[key] for key in ("precision", "recall", "f1", "f1_LOC", "f1_PER")], expected
    )


def test_correlations_are_scipys_and_f1s_are_scikit_learns(model):
    worse, scored, labelled = noisy(model, 0.1), rows("stars", "val"), rows("topics", "val")
    guesses, truth = (
        worse.predict([r["text"] for r in scored], task="stars"),
        [r["label"] for r in scored],
    )
    scores = worse.evaluate_split(task="stars")
    assert scores["pearson"] == pytest.approx(stats.pearsonr(guesses, truth)[0])
    assert scores["spearman"] == pytest.approx(stats.spearmanr(guesses, truth)[0])
    found = [each.labels for each in worse.classify([r["text"] for r in labelled])]
    marks = [
        [[c in own for c in COLOURS] for own in side]
        for side in ([r["label"] for r in labelled], found)
    ]
    scores = worse.evaluate_split(task="topics")
    assert scores["micro_f1"] != scores["macro_f1"]
    for kind in ("micro", "macro"):
        assert scores[f"{kind}_f1"] == pytest.approx(sklearn.f1_score(*marks, average=kind))


@pytest.mark.parametrize(
    ("answer", "accepted", "expected"),
    [
        ("The  U.S. Army!", ["navy", "us army"], (1, 1)),
        ("red red fox", ["a red dog", "fox red cub"], (0, 2 / 3)),
        ("theatre", ["atre"], (0, 0)),
        ("“fox”", ["fox"], (0, 0)),  # the script drops only ASCII's punctuation
        ("北京", ["北京市"], (0, 0.8)),
        ("“北京”。", ["北京"], (1, 1)),
        ("1949年", ["在 1949 年"], (0, 0.8)),
        ("Zoe\u0308", ["Zoë"], (1, 1)),
        ("", [], (1, 1)),
        ("fox", [], (0, 0)),
        ("", ["the", "fox"], (0, 0)),
    ],
)
def test_answers_are_scored_by_squads_rules(answer, accepted, expected):
    assert answer_scores(answer, accepted) == pytest.approx(expected)


def test_an_entity_or_answer_is_found_once_wherever_the_windows_fall(model):
    texts = [f"😀 {'we ' * n}saw New York{' so' * (70 - n)}" for n in range(70)]
    assert len(model.tokenizer.encode(texts)[0]) > 2 * model.config.model.max_length
    for text, entities, answer in zip(
        texts, model.tag(texts), model.answer(["Where?"] * 70, texts), strict=True
    ):
        start = text.index("New York")
        assert [entity[:4] for entity in entities] == [("New York", "LOC", start, start + 8)]
        assert answer[:3] == ("New York", start, start + 8)


def test_offsets_count_words_for_a_list_and_nothing_is_found_in_nothing(model):
    found = model.tag([["we", "", "saw", "Kim", "Park"], [], "", " \n"])
    assert found[0][-1][:4] == ("Kim Park", "PER", 3, 5)
    assert found[1:] == [[], [], []]
    assert model.tag([]) == model.answer([], []) == []
    with pytest.raises(aj.UserError, match=r"texts\[0\]\[1\] must be a string"):
        model.tag([["a", 1]])


def test_no_answer_is_given_only_where_it_is_allowed(model):
    assert model.config.tasks["asked"].no_answer
    assert [each[:3] for each in model.answer(["Where?"] * 2, ["we saw it", ""])] == [
        ("", 0, 0)
    ] * 2
    assert model.answer("Where?", "we saw it", no_answer=False)[0].text
    with pytest.raises(aj.UserError, match="Question 2 has 80 tokens"):
        model.answer(["Where?", "we saw " * 40], "Rome")
    with pytest.raises(aj.UserError, match="2 questions and 1 contexts"):
        model.answer(["a", "b"], ["c"])


def with_settings(model, name, **settings):
    copy, own = model.without_heads([]), dataclasses.replace(model.config.tasks[name], **settings)
    copy.config = dataclasses.replace(model.config, tasks={**model.config.tasks, name: own})
    return copy


@pytest.mark.parametrize("no_answer", [None, False, True])
def test_evaluate_and_answer_have_one_rule_for_no_answer(model, data, no_answer):
    model, asked = with_settings(model, "asked", no_answer=no_answer), rows("asked", "val")
    found = model.answer([r["question"] for r in asked], [r["context"] for r in asked])
    right = [[a.text] == (r["answers"]["text"] or [""]) for a, r in zip(found, asked, strict=True)]
    scores = model.evaluate_file(path := data / "asked" / "val.jsonl", task="asked")
    assert scores["exact_match"] == pytest.approx(100 * np.mean(right))
    assert (scores["unanswerable_f1"] > 90) == bool(no_answer)
    task = model.tasks["asked"]
    assert task.evaluate_file(model.predictor, path, no_answer=True)["unanswerable_f1"] > 90


def test_a_long_question_is_read_whole_in_a_wider_window(model):
    narrow, question = with_settings(model, "asked", window=16), "we saw " * 7
    assert narrow.answer(question, "so Rome") == model.answer(question, "so Rome")
    assert narrow.answer(question, "so Rome") != model.answer("we saw " * 3, "so Rome")


def test_a_score_over_nothing_is_not_given(model, tmp_path):
    same = write_lines(tmp_path / "a.tsv", ["so red\t1", "we saw\t1"])
    assert model.evaluate_file(same, task="stars").keys() == {"loss", "sentences"}
    with pytest.raises(aj.UserError, match="nothing to rank"):
        model.evaluate_file(write_lines(tmp_path / "b.tsv", ["so red\twe rot"]), task="alike")
    line = {"question": "Where?", "context": "we saw it", "answers": ["Rome"]}
    with pytest.raises(aj.UserError, match=r"No answer .* is in its context"):
        model.evaluate_file(write_lines(tmp_path / "c.jsonl", [json.dumps(line)]), task="asked")


def test_answers_that_are_not_at_their_offset_are_counted(model, tmp_path, capsys):
    answers = [("Rome", 7), ("Rome", 2), ("Rome", 3), ("Oslo", 7)]
    lines = [
        {
            "question": "Where?",
            "context": "we saw Rome",
            "answers": [{"text": t, "answer_start": n}],
        }
        for t, n in answers
    ]
    task = prepare(
        model, "answering", path := write_lines(tmp_path / "a.jsonl", map(json.dumps, lines))
    )
    said = capsys.readouterr().err
    assert re.search(
        "2 answer.* no answer_start that matches.*line 2.\n.*1 answer.* nowhere.*line 4", said
    )
    ends = task.batch(np.arange(task.rows_per_epoch())).ends
    assert list(collections.Counter(map(tuple, ends[ends.any(axis=-1)])).values()) == [3]
    assert task.settings.no_answer is False
    assert model.evaluate_file(path, task="asked")["exact_match"] == 75


def test_tags_stay_with_their_words_and_numbers_need_names(model, tmp_path):
    line = {"tokens": ["Ann", "", "Qxq", "Rome"], "ner_tags": [1, 0, 0, 2]}
    path = write_lines(tmp_path / "a.jsonl", [json.dumps(line)])
    tokens, labels = prepare(model, "tagging", path, "task.labels=O,B-PER,B-LOC").batch(
        np.arange(1)
    )
    assert model.tokenizer.pieces(tokens.ids[labels > 0]) == ["▁Ann", "▁", "▁", "▁Rome"]
    assert labels[labels > 0].tolist() == [2, 1, 1, 3]
    with pytest.raises(aj.UserError, match=r"are numbers.*task\.labels"):
        prepare(model, "tagging", path)
    with pytest.raises(aj.UserError, match="line 1, has the tag '2'"):
        prepare(model, "tagging", path, "task.labels=O,B-PER")


def test_plain_tags_are_scored_by_accuracy_and_given_for_each_word(model, tmp_path):
    plain, names = model.without_heads([]), model.config.tasks["names"]
    renamed = dict(zip(names.labels, ["X", "PLACE", "NAME", "MORE", "LAST"], strict=True))
    tasks = {
        **model.config.tasks,
        "names": dataclasses.replace(names, labels=tuple(renamed.values())),
    }
    plain.config = dataclasses.replace(model.config, tasks=tasks)
    assert [each[:2] for each in plain.tag("we saw Rome")[0]] == [
        ("we", "X"),
        ("saw", "X"),
        ("Rome", "PLACE"),
    ]
    scores = plain.evaluate_file(
        write_lines(tmp_path / "a.conll", ["we X", "saw VERB"]), task="names"
    )
    assert (scores["accuracy"], "f1" in scores) == (0.5, False)


def test_numbers_that_are_spelled_apart_are_one_label_and_marks_are_none(model, tmp_path, capsys):
    task = prepare(
        model,
        "multi_label",
        write_lines(tmp_path / "a.tsv", ["so\t1", "we\t1,2", "it\t+1;2.0", "then\t-"]),
    )
    assert task.settings.labels == ("1", "2")
    assert task.batch(np.arange(1)).marks.sum(axis=(0, 1)).tolist() == [3, 2]
    task = prepare(
        model, "regression", write_lines(tmp_path / "b.tsv", ["so\t1", "we\t-", "it\t+2.5"])
    )
    assert "left out 1 row(s) that have no number" in capsys.readouterr().err
    assert task.batch(np.arange(1)).numbers.sum() == 3.5


def test_all_of_a_batch_are_negatives_but_not_the_same_text(model, tmp_path):
    pairs = [
        ("red", "rot"),
        ("so red", "rot"),
        ("blue", "blau"),
        ("blue", "so blau"),
        ("grey", "grau"),
        ("grau", "grey"),
    ]
    pairs += [(f"we saw {'it ' * n}green", f"grün {n}") for n in range(9)]
    path = write_lines(tmp_path / "a.tsv", map("\t".join, pairs))
    task, worse = prepare(model, "contrastive", path), noisy(model, 0.1)
    task.name = "alike"
    assert task.rows_per_epoch() > 2
    first, second = (worse.embed(side, pooling="model") for side in zip(*pairs, strict=True))
    scores, losses = first @ second.T / 0.05, []
    for n, (a, b) in enumerate(pairs):
        rivals = [m for m, (c, d) in enumerate(pairs) if m == n or (a != c and d not in (a, b))]
        losses.append(special.logsumexp(scores[n, rivals]) - scores[n, n])
    batch = jax.tree.map(
        lambda *parts: np.concatenate(parts),
        task.batch(np.arange(task.rows_per_epoch())),
        task.blank(),
    )
    assert loss_of(worse, task, batch) == pytest.approx(np.mean(losses), rel=1e-3)
    with pytest.raises(aj.UserError, match="microbatches must be 1"):
        prepare(model, "contrastive", path, "train.microbatches=2")


def test_embeddings_are_scored_by_retrieval_or_by_correlation(model, tmp_path):
    worse, pairs = noisy(model, 0.15), [(f"so {a}", f"we {b}") for a, b in COLOURS.items()]
    first, second = (worse.embed(side, pooling="model") for side in zip(*pairs, strict=True))
    scores = worse.evaluate_file(
        write_lines(tmp_path / "a.tsv", map("\t".join, pairs)), task="alike"
    )
    assert (
        1
        > scores["mrr"]
        == pytest.approx(sklearn.label_ranking_average_precision_score(np.eye(6), first @ second.T))
    )
    truth = [3, 1, 4, 1, 5, 9]
    path = write_lines(
        tmp_path / "b.tsv", (f"{a}\t{b}\t{n}" for (a, b), n in zip(pairs, truth, strict=True))
    )
    expected = stats.spearmanr((first * second).sum(axis=1), truth)[0]
    assert worse.evaluate_file(path, task="alike")["spearman"] == pytest.approx(expected)
    path.write_text("text1\ttext2\tscore\n" + path.read_text())
    task = prepare(model, "contrastive", path)
    scores = task.batch(np.arange(task.rows_per_epoch())).scores
    assert sorted(scores[scores > 0]) == sorted(truth)


def test_many_short_texts_get_rows_of_their_own_and_keep_their_order(model):
    texts, lengths = (
        Sequences.of([[n] * (200 if n % 999 == 5 else 9) for n in range(30_000)]),
        set(),
    )

    def first_ids(placed):
        lengths.add(placed.length)
        return placed.table(placed.examples, placed.length)

    assert per_example([texts], first_ids, model.predictor.mesh).tolist() == list(range(30_000))
    assert lengths == {64, 256}


def test_the_commands_answer_line_for_line(run, command, model, tmp_path):
    lines = "😀 we saw Kim Park so Rome\n\nwe saw it\n".encode()
    assert command("tag", run, stdin=lines)[0] == "PER: Kim Park\tLOC: Rome\n\n\n"
    (entity,) = json.loads(command("tag", run, "--json", "--words", "so Kim Park")[0])
    assert [entity[key] for key in ("text", "label", "start", "end")] == ["Kim Park", "PER", 1, 3]

    lines = b'Where?\twe saw Oslo\n\n{"question": "Where?", "context": "so New\\nYork"}\nWhere?\twe saw it\n'
    assert re.fullmatch(
        r"Oslo\t\S+\n\n[^\t\n]*\t\S+\n\t\S+\n", command("answer", run, stdin=lines)[0]
    )
    context = write_lines(tmp_path / "context.txt", ["we saw Lima"])
    assert (
        json.loads(command("answer", run, "Where?", "--context-file", context, "--json")[0])[
            "start"
        ]
        == 7
    )
    assert (
        "line 2 needs a question and its context"
        in command("answer", run, stdin=b"\nWhere?\n", status=2)[1]
    )

    assert re.fullmatch(r"red\t\S+\n\n", command("classify", run, "we saw red", "we saw")[0])
    found = float(command("predict", run, "--task", "stars", "we saw\tblue")[0])
    assert found == pytest.approx(model.predict([("we saw", "blue")], task="stars")[0])
    assert "It can classify, tag, answer" in command("fill-mask", run, "a [MASK]", status=2)[1]


def test_vectors_stream_to_npy_and_json_lines(run, command, model, tmp_path, monkeypatch):
    monkeypatch.setattr("attn_jax.cli.streams._GROUP", 2)
    texts = ["red", "", "we saw blue", "grau", "so " * 20]
    source, out = write_lines(tmp_path / "in.txt", texts), tmp_path / "out.npy"
    long = b"red\nrot\nso\n" + b"so " * 50
    assert "Text 4 has 53 tokens" in command("embed", run, stdin=long, status=2)[1]
    command("embed", run, "--input", source, "--output", out)
    assert_allclose(np.load(out), model.embed(texts, pooling="model"), atol=1e-5)
    printed = command("embed", run, "--input", source)[0]
    assert np.array_equal(
        np.float32([json.loads(line) for line in io.StringIO(printed)]), np.load(out)
    )
    command("embed", run, "--output", out)
    assert np.load(out).shape == (0, 32)
    assert (
        "End its name in .npy" in command("embed", run, "a", "--output", f"{out}.gz", status=2)[1]
    )


def test_a_pair_is_drawn_from_the_command(run, command, tmp_path):
    command("attention", run, "Where?", "--target", "we saw <b>Rome", "--out", tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "Rome" in page
    assert "<b>Rome" not in page


SHORT = ("train.steps=8", "train.checkpoint_every=4", "train.validate_every=4", "model.dropout=0.1")


@pytest.mark.long
def test_a_stopped_run_goes_on_as_if_it_never_was(data, tmp_path):
    config = aj.load_config("bert-tiny", *settings(data), *SHORT)

    def stop(line):
        if line["step"] == 4:
            raise KeyError

    with pytest.raises(KeyError):
        aj.train(config, tmp_path / "stopped", callbacks=[stop])
    for folder in ("stopped", "whole"):
        assert "asked/val_f1" in aj.train(config, tmp_path / folder).metrics[-1]
    assert_same_weights(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.long
def test_every_mesh_gives_the_losses_of_one_device(data, tmp_path):
    meshes = {
        "one": (1, []),
        "data": (4, []),
        "split": (4, ["mesh.fsdp=2", "mesh.tensor=2"]),
        "along": (2, ["mesh.sequence=2"]),
    }
    for name, (devices, keys) in meshes.items():
        finish(
            start(
                "train",
                "bert-tiny",
                *settings(data),
                *SHORT,
                *keys,
                "--out",
                tmp_path / name,
                devices=devices,
            )
        )
        assert_allclose(losses_of(tmp_path / name), losses_of(tmp_path / "one"), rtol=2e-3)


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS.values())
def test_a_plan_needs_no_data(kind):
    assert (
        aj.runner.plan(aj.load_config("bert-base", f"task.kind={kind}"), tpu="v5e-8").parameters
        > 1e8
    )
