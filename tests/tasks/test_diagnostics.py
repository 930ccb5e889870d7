import numpy as np
import pytest

import attn_jax as aj
from attn_jax.planning.flops import step_flops
from attn_jax.runner.budget import in_steps
from attn_jax.tasks.mixture import Mixture


def prepared(preset, *overrides):
    mixture = Mixture(aj.load_config(preset, *overrides))
    return mixture.prepared(mixture.make_tokenizer())


def rows_of(preset, numbers, *overrides):
    """As words, each with its targets by their places."""
    (task,) = prepared(preset, *overrides).tasks.values()
    tokens, places, labels = task.batch(np.array(numbers))
    words = [task.tokenizer.decode(ids).split() for ids in tokens.ids.tolist()]
    wanted = [task.tokenizer.decode(ids).split() for ids in labels.tolist()]
    return [
        (row, dict(zip(*t, strict=True)))
        for row, *t in zip(words, places.tolist(), wanted, strict=True)
    ]


@pytest.mark.parametrize(("pairs", "length"), [(8, 64), (5, 15)])
def test_each_key_is_asked_for_once_and_its_target_is_its_value(pairs, length):
    for row, targets in rows_of(
        "recall", range(50), f"task.pairs={pairs}", f"data.row_length={length}"
    ):
        table = dict(zip(row[: 2 * pairs : 2], row[1 : 2 * pairs : 2], strict=True))
        asked = {n: word for n, word in enumerate(row) if n >= 2 * pairs and word != "."}
        assert sorted(asked.values()) == sorted(table)
        assert len(table) == pairs
        assert targets == {place: table[key] for place, key in asked.items()}


@pytest.mark.parametrize("length", [32, 64])
def test_the_targets_of_a_copy_are_the_string_and_none_is_seen_before_its_turn(length):
    for row, targets in rows_of("copying", range(50), f"data.row_length={length}"):
        string, copy = " ".join(row).strip(". ").split(" . ")
        assert list(targets.values()) == string.split()
        assert (
            [row[place] for place in targets] == [".", *copy.split()] == [".", *string.split()[:-1]]
        )


@pytest.mark.parametrize("preset", ["recall", "copying"])
def test_a_row_depends_on_its_number_and_the_seed_and_never_repeats(preset):
    rows = rows_of(preset, [*range(200), 2**40])
    assert rows_of(preset, [7, 2**40]) == [rows[7], rows[-1]]
    rows += rows_of(preset, range(200), "train.seed=1")
    assert len({tuple(row) for row, _ in rows}) == 401


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.pairs=22", "data.row_length of 66"),
        ("task.symbols=10", "task.symbols=16"),
        ("task.symbols=999", "tokenizer.size=1261"),
        ("task.copied=4", "no effect on recall"),
        ("data.path=text.txt", "generates its own rows"),
        ("data.test=other", "has val and test"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_cure(override, message):
    with pytest.raises(aj.UserError, match=message):
        prepared("recall", override)


def test_logits_are_computed_only_at_the_targets():
    few, many = (step_flops(prepared("recall", f"task.pairs={n}")) for n in (4, 5))
    assert many - few == 6 * 64 * 64 * 518  # rows, d_model and vocabulary, for one more target


def test_a_budget_becomes_steps_and_the_first_to_run_out_counts():
    flops = step_flops(prepared("recall"))

    def steps(*overrides):
        return in_steps(prepared("recall", *overrides)).steps

    assert steps("train.tokens=40960") == 10
    assert steps(f"train.flops={7 * flops}", "train.microbatches=3", "model.remat=true") == 7
    assert steps(f"train.flops={70 * flops}", "model.d_ff=512") < 50
    assert steps("train.tokens=40960", "train.steps=4") == 4


@pytest.mark.long
def test_a_schedule_ends_with_its_budget(tmp_path):
    small = ("model.decoder_layers=1", "train.batch_tokens=256", "train.log_every=1")
    run = aj.train(aj.load_config("recall", *small, "train.tokens=5120"), tmp_path)
    rates = [line["learning_rate"] for line in run.metrics]
    assert (run.step, run.metrics[-1]["target_tokens"]) == (20, 5120)
    assert rates[-1] == pytest.approx(max(rates) / 15)
    assert 0 <= run.metrics[-1]["val_accuracy"] < 0.1


@pytest.mark.long
@pytest.mark.parametrize("preset", ["recall", "copying"])
def test_the_preset_learns_its_task(preset, tmp_path):
    assert aj.train(aj.load_config(preset), tmp_path).metrics[-1]["val_accuracy"] >= 0.99
