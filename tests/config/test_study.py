import pytest

import attn_jax as aj
from attn_jax.config.study import load_study


def load(tmp_path, text, *overrides):
    (tmp_path / "study.toml").write_text(f'extends = "demo"\n{text}', encoding="utf-8-sig")
    return load_study(tmp_path / "study.toml", *overrides)


def test_variants_times_grid_with_overrides_on_top(tmp_path):
    text = """seeds = [3, 4]
    [variants.wide]
    "model.d_ff" = 99
    [variants.plain]
    seeds = [7]
    [grid]
    model.dropout = [0.1, 0.3]
    """
    variants = load(tmp_path, text, "train.minutes=2")
    assert [(v.name, v.seeds, v.config.model.dropout) for v in variants] == [
        ("wide, dropout=0.1", (3, 4), 0.1),
        ("wide, dropout=0.3", (3, 4), 0.3),
        ("plain, dropout=0.1", (7,), 0.1),
        ("plain, dropout=0.3", (7,), 0.3),
    ]
    assert variants[0].config == aj.load_config(
        "demo", "model.d_ff=99", "model.dropout=0.1", "train.minutes=2"
    )


@pytest.mark.parametrize("name", ["..", "../up", "/", "深い", "x" * 400, "a\\\\b"])
def test_any_name_gives_one_plain_folder(tmp_path, name):
    (variant,) = load(tmp_path, f'[variants."{name}"]')
    (tmp_path / variant.folder).mkdir()
    assert {path.name for path in tmp_path.iterdir()} == {variant.folder, "study.toml"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[variants.a]\nmodel.head = 1\n[variants.b]\nmodel.heads = 7", r"a: .*model.heads\?.*b: "),
        ("[grid]\nmodel.heads = 2", "must list its values"),
        ("[grid]\nheads = [2]", "Did you mean model.heads"),
        ("seeds = 3", r"\[0, 1, 2\]"),
        ("seeds = [1, 1]", "twice"),
        ("seeds = [1]\n[grid]\ntrain.seed = [1, 2]", "Keep one"),
        ('[variants."a b"]\nseeds = [1]\n[variants."A/B"]', "share the folder"),
        ("[variants.a]\n[variants.b]", "same config and seeds"),
        ("[variants.a]\nmodel.heads = 2\n[grid]\nmodel.heads = [4, 8]", "grid would replace"),
        ("[tune]\nmodel.heads = [2, 4]\n[grid]\nmodel.heads = [4, 8]", r"tune\] would replace"),
        ("[tune]\nmodel.dropout = [0.1, 1.5]", "model.dropout must be"),
        ("[tune]\nmodel.dropout = [0.1, 0.1]", "a value twice"),
        ("[tune]\ntrain.seed = [1, 2]", "lucky run"),
        ('variants = ["a"]', "must be a table"),
        ('[variants.a]\npublished = {bleu = "high"}', "published.bleu must be a number"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(aj.UserError, match=f"(?s)study.toml: .*{message}"):
        load(tmp_path, text)


def test_an_override_of_the_key_that_variants_differ_in_is_refused(tmp_path):
    with pytest.raises(aj.UserError, match=r"differ in model\.dropout"):
        load(tmp_path, "[variants.a]\n[variants.b]\nmodel.dropout = 0.3", "model.dropout=0.2")
