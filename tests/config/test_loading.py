import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import attn_jax as aj
from attn_jax.config.loading import dumps, loads, presets
from attn_jax.config.study import load_study
from tests.helpers import ROOT

EXPERIMENTS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("experiments/**/*.toml"))


@pytest.mark.parametrize("name", presets() + EXPERIMENTS)
def test_every_shipped_config_loads_and_survives_being_stored(name):
    variants = [] if name in presets() else load_study(ROOT / name)
    for config in [variant.config for variant in variants] or [aj.load_config(name)]:
        assert loads(dumps(config).encode(), name) == config


@given(
    st.integers(1, 10**9),
    st.floats(1e-12, 1e3),
    st.booleans(),
    st.text().filter(lambda t: t[:1] not in "'\""),
)
def test_overrides_mean_what_they_look_like(steps, rate, flag, text):
    overrides = f"train.steps={steps:_}", f"optimizer.learning_rate={rate!r}", f"model.remat={flag}"
    config = aj.load_config("base", *overrides, f"data.prefix={text}")
    assert (config.train.steps, config.optimizer.learning_rate) == (steps, rate)
    assert (config.model.remat, config.data.prefix) == (flag, text)


@given(st.lists(st.text(st.characters(min_codepoint=32, max_codepoint=126)), max_size=4))
def test_a_list_in_toml_means_what_it_does_there(labels):
    assert aj.load_config("base", f"task.labels={json.dumps(labels)}").task.labels == tuple(labels)


@pytest.mark.parametrize("spelled", ['["a,b","c"]', "'a,b', c", '[ "a,b" , c, ]'])
def test_quotes_keep_a_comma_in_an_item(spelled):
    assert aj.load_config("base", f"task.labels={spelled}").task.labels == ("a,b", "c")


def test_minutes_replace_inherited_steps():
    assert aj.load_config("base", "train.minutes=3").train.steps is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.haeds=4", "Did you mean model.heads"),
        ("steps=4", "train.steps"),
        ("model.heads=7", "does not divide"),
        ("model.dropout=1.5", "model.dropout must be at least 0 and below 1"),
        ("train.steps=many", "train.steps must be a whole number"),
        ("model.positions=rotory", "Did you mean rotary"),
        ("train.steps", "section.key=value"),
    ],
)
def test_mistakes_name_the_key(override, message):
    with pytest.raises(aj.UserError, match=message):
        aj.load_config("base", override)


def test_a_file_from_windows_extends_another(tmp_path):
    (tmp_path / "é a.toml").write_text('extends = "big"\n[model]\nheads = 4')
    (tmp_path / "b.toml").write_bytes(
        '\ufeffextends = "é a.toml"\r\n[model]\r\nd_ff = 8\r\n'.encode()
    )
    model = aj.load_config(tmp_path / "b.toml").model
    assert (model.d_model, model.heads, model.d_ff) == (1024, 4, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "a.toml"', "circle"),
        ("format = 99", "Upgrade"),
        ("[model\n", "a.toml is not valid TOML.*line 1"),
    ],
)
def test_bad_files_are_named(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(aj.UserError, match=message):
        aj.load_config(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("model.encoder_layers=10000000", "below 2048"),
        ("train.microbatches=10000000000", "below 65536"),
        ("train.steps=" + "9" * 30, "over 18 digits"),
        ("train.steps=" + "9" * 5000, "over 100 digits|a whole number"),
        (".".join(["a"] * 5000) + "=1", "over 100 parts|over 200 characters"),
    ],
    ids=lambda text: text[:24],
)
def test_what_is_past_a_limit_is_refused_with_the_limit(tmp_path, line, limit):
    (tmp_path / "c.toml").write_text(line)
    for arguments in (["demo", line], [tmp_path / "c.toml"]):
        with pytest.raises(aj.UserError, match=limit):
            aj.load_config(*arguments)
