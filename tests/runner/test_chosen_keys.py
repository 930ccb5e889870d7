"""A key that the user set is followed or refused: on resuming, beside `init`, and where nothing reads it."""

import shutil
from dataclasses import replace

import numpy as np
import optax
import pytest

import attn_jax as aj
from attn_jax.config import Config, DecodeConfig, ModelConfig, TaskConfig, TrainConfig
from attn_jax.config.loading import dumps, loads
from attn_jax.config.schema import replace_keys
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.models import named_weights
from attn_jax.pipelines import Pipeline
from attn_jax.runner import budget, record, unread, warm_start
from attn_jax.tasks.mixture import Mixture
from tests.helpers import TINY, tiny, write_lines


def stored(*command):
    return loads(dumps(aj.load_config(*command)).encode(), "run")


def test_overrides_own_files_and_programs_choose_keys_and_presets_do_not(tmp_path):
    write_lines(tmp_path / "a.toml", ['extends = "big"', "model.heads = 16"])
    write_lines(tmp_path / "b.toml", ['extends = "a.toml"', 'embed.prompts.query = "q: "'])
    config = aj.load_config(tmp_path / "b.toml", "train.seed=0")
    config = replace(config, train=replace(config.train, average=1), decode=DecodeConfig(beam=4))
    config = replace_keys(config, "model", vocab_size=9)
    expected = {"model.heads", "embed.prompts", "train.seed", "train.average", "decode.beam"}
    expected.add("embed.prompts.query")
    assert config.chosen_keys() == expected
    own = Config(train=TrainConfig(seed=0), tasks={"a": TaskConfig(kind="tagging")})
    assert own.chosen_keys() == {"train.seed", "tasks.a.kind"}
    assert not aj.load_config("big").chosen_keys()


def test_a_resumed_run_keeps_every_key_that_the_user_did_not_set():
    began = stored("big", "train.batch_tokens=25600", "model.dropout=0.2", "data.too_long=none")
    assert record.resumed(aj.load_config("big"), began) == began
    asked = record.resumed(aj.load_config("big", "train.batch_tokens=24576"), began)
    with pytest.raises(aj.UserError, match="batch_tokens was 25600 and is now 24576"):
        record.changes(began, asked, "run")
    began = stored("big", "train.seed=3")
    with pytest.raises(aj.UserError, match="seed was 3 and is now 0"):
        record.changes(began, record.resumed(Config(train=TrainConfig(seed=0)), began), "run")


def test_a_length_or_a_source_that_is_set_replaces_the_stored_one():
    began = stored("demo", "train.epochs=2")
    now = record.resumed(aj.load_config("demo", "train.minutes=1", "data.path=moved"), began)
    assert (now.train.steps, now.train.epochs, now.train.minutes) == (None, None, 1)
    assert (now.data.corpus, now.data.path) == (None, "moved")


def test_a_shared_data_key_reaches_each_task_of_a_resumed_run():
    tasks = ("tasks.a.kind=translation", "tasks.b.kind=masked_lm", "tasks.b.data.path=text")
    began = stored("demo", *tasks, "tasks.a.data.row_length=128")
    now = record.resumed(aj.load_config("demo", *tasks, "data.validation=dev"), began)
    assert [task.data.validation for task in now.tasks.values()] == ["dev", "dev"]
    assert (now.tasks["a"].data.row_length, now.tasks["b"].data.path) == (128, "text")


def test_an_edited_copy_of_a_stored_config_is_followed_and_never_refused_for_idle_keys(tmp_path):
    began = stored("fine-tune", "decode.beam=2", "model.relative_buckets=8")
    (tmp_path / "c.toml").write_text(dumps(began).replace("log_every = 20", "log_every = 7"))
    unread.check_keys(config := aj.load_config(tmp_path / "c.toml"))
    assert record.changes(began, record.resumed(config, began), "run") == {
        "train.log_every": "train.log_every was 20 and is now 7"
    }
    assert not record.resumed(aj.load_config("fine-tune", "decode.beam=2"), began).chosen_keys()


def test_another_preset_is_refused_and_a_mesh_for_other_devices_is_dropped(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    with pytest.raises(aj.UserError, match="of the preset demo, not of big"):
        aj.train(aj.load_config("big"), run)
    (run / "config.toml").write_text(
        (run / "config.toml").read_text().replace("fsdp = 1", "fsdp = 7")
    )
    assert aj.train(aj.load_config("demo"), run).step == 12


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.d_model = 256", "model.d_model=64, not 256"),
        ('tokenizer.path = "other.model"', "tokenizer.path=none, not other.model"),
        ("tokenizer.size = 900", "tokenizer.size=700, not 900"),
    ],
)
def test_a_file_cannot_contradict_init(tmp_path, line, message):
    file = write_lines(tmp_path / "c.toml", ['extends = "multi30k"', 'init = "parent"', line])
    with pytest.raises(aj.UserError, match=message):
        warm_start.inherit(aj.load_config(file), stored("demo"))


def test_a_runs_own_config_starts_another_from_an_import_and_resumes_it(tmp_path):
    (tmp_path / "c.toml").write_text(dumps(stored("demo", "tokenizer.size=900")))
    config = aj.load_config(tmp_path / "c.toml", "init=x")
    began = warm_start.inherit(config, stored("demo", "model.vocab_size=700"))
    assert not record.changes(began, record.resumed(config, began), "run")


def test_init_hands_on_what_the_user_did_not_set(tmp_path):
    own = ("decode.split_sentences=true", "decode.unsupported=typical_p")
    parent = stored("demo", "decode.beam=1", "decode.min_length=3", "data.prefix=say: ", *own)
    file = write_lines(tmp_path / "c.toml", ['extends = "demo"', 'init = "x"', "decode.beam = 4"])
    child = warm_start.inherit(aj.load_config(file), parent)
    assert child.decode == DecodeConfig(beam=4, min_length=3, length_offset=0)
    assert child.data.prefix == "say: "
    assert warm_start.inherit(aj.load_config(file, "data.prefix="), parent).data.prefix == ""
    several = aj.load_config(file, "tasks.a.kind=translation", "tasks.b.kind=tagging")
    tasks = warm_start.inherit(several, parent).tasks
    assert (tasks["a"].data.prefix, tasks["b"].data) == ("say: ", None)
    parent = stored("fine-tune", "task.pooling=mean")
    for keys, pooling in (((), "mean"), (["task.pooling=first"], "first")):
        child = warm_start.inherit(aj.load_config("fine-tune", "init=x", *keys), parent)
        assert child.task.pooling == pooling


@pytest.mark.parametrize(
    ("labels", "places"),
    [
        (("CONTRADICTION", "ENTAILMENT", "NEUTRAL"), [2, 0, 1]),
        (("contradiction", "entailment"), [2, 0]),
        (("bad", "good", "neutral"), None),
    ],
)
def test_the_same_labels_in_another_order_keep_the_head(tiny_run, labels, places):
    def mixture(labels, **keys):
        model = ModelConfig(vocab_size=700, encoder_layers=1, d_model=8, d_ff=8, heads=2)
        task = TaskConfig(kind="classification", labels=labels)
        return Mixture(Config(model=model, task=task, **keys))

    first, rng = mixture(("ENTAILMENT", "NEUTRAL", "CONTRADICTION")), np.random.default_rng(0)
    weights = {n: rng.random(w.shape, np.float32) for n, w in named_weights(first.skeleton).items()}
    mesh = aj.parallel.make_mesh(first.config.mesh, first.config.model)
    parent = Pipeline(first, first.predictor(weights, tokenizer := load_tokenizer(tiny_run), mesh))
    given = warm_start.first_weights(mixture(labels, init="parent"), tokenizer, parent)
    for name in (f"heads.classification.classifier.{part}" for part in ("kernel", "bias")):
        if places is None:
            assert name not in given
        else:
            np.testing.assert_array_equal(given[name], weights[name][..., places])


@pytest.mark.parametrize(
    "keys",
    [
        "model.relative_buckets=8",
        "model.rotary_base=100",
        "model.positions=rotary model.window_rotary_base=100",
        "model.pre_norm=false model.first_norm=false",
        "model.norm=rms model.norm_bias=true",
        "model.remat_keeps=products",
        "tokenizer.path=x.model tokenizer.size=500",
        "task.kind=masked_lm decode.beam=2",
        "train.profile=13",
    ],
)
def test_a_key_that_nothing_reads_is_refused(tmp_path, keys):
    with pytest.raises(
        aj.UserError, match=f"{keys.split()[-1].split('=')[0]} would have no effect"
    ):
        aj.train(tiny(*keys.split()), tmp_path)


def test_an_optimizer_key_beside_an_optimizer_is_refused(tmp_path):
    config = aj.load_config("demo", *TINY, "optimizer.clip_norm=1")
    with pytest.raises(aj.UserError, match=r"optimizer\.clip_norm would have no effect"):
        aj.train(config, tmp_path, optimizer=optax.sgd(0.1))


def test_fine_tuning_lasts_as_many_epochs_on_a_small_file_as_on_a_large_one(tiny_run, tmp_path):
    for count in (200, 4000):
        rows = (f"The dog sleeps {n} times.\t{'ab'[n % 2]}" for n in range(count))
        config = aj.load_config("fine-tune", f"data.path={write_lines(tmp_path / 'a.tsv', rows)}")
        mixture = Mixture(config).prepared(load_tokenizer(tiny_run))
        seen = budget.in_steps(mixture).steps * (
            config.train.batch_tokens // config.data.row_length
        )
        assert seen / mixture.tasks["classification"].rows_per_epoch() == pytest.approx(4, abs=0.5)
