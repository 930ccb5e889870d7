import io
import itertools
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pytest

import attn_jax as aj
from attn_jax import viz
from attn_jax.viz import canvas
from tests.helpers import log_of


def drawn(figure):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # such as a glyph that is missing
        figure.savefig(io.BytesIO(), format="png")
    return figure.axes[0]


def test_a_heat_map_goes_on_the_given_axes_with_its_tokens_as_text():
    figure, ax = plt.subplots()
    weights, tokens = np.random.default_rng(0).random((3, 3)), ["<script>", r"$\nosuch$", "a\nb"]
    assert viz.plot_head(weights, tokens, ax=ax) is figure
    assert np.allclose(drawn(figure).images[0].get_array(), weights)
    assert [label.get_text() for label in ax.get_xticklabels()] == [*tokens[:2], r"a\nb"]
    plt.close(figure)


def test_the_labels_of_a_long_input_do_not_overlap():
    ax = drawn(viz.plot_head(np.eye(400), [f"word{n}" for n in range(400)]))
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert len(boxes) > 50
    assert all(box.y0 > below.y1 - 2 for box, below in itertools.pairwise(boxes))


def test_chinese_gets_glyphs():
    if not any("我" in canvas._characters(path) for _, path in canvas._installed_fonts()):
        pytest.skip("needs a Chinese font, such as Debian's fonts-noto-cjk")
    assert len(drawn(viz.plot_query(np.ones(6), list("我爱我的祖国"))).patches) == 6


def test_without_a_font_the_warning_names_one(monkeypatch):
    monkeypatch.setattr(canvas, "_installed_fonts", list)
    with pytest.warns(UserWarning, match="我.*fonts-noto-cjk"):
        viz.plot_head(np.eye(1), ["我"])


def test_masks_positions_grids_and_curves(trained_run, tiny_run):
    assert (drawn(viz.plot_mask(aj.causal_mask(), 5)).images[0].get_array() == np.tri(5)).all()
    assert drawn(viz.plot_positions(aj.sinusoidal_positions(np.arange(9), 4))).images[
        0
    ].get_size() == (9, 4)
    assert len(viz.plot_heads(np.ones((2, 3, 4, 5))).axes) == 6
    training, validation, other = drawn(viz.plot_curves([trained_run, tiny_run])).lines
    assert list(training.get_ydata()) == [line["loss"] for line in log_of(trained_run)]
    assert (list(validation.get_xdata()), other.get_label()) == ([200, 400], "tiny-run")


def test_the_curves_of_a_multi_task_run_have_each_tasks_validation():
    log = [{"step": 1, "loss": 3.0, "a/val_loss": 1.0, "a/val_mask_loss": 5.0, "b/val_loss": 2.0}]
    found = {line.get_label(): line.get_ydata()[0] for line in drawn(viz.plot_curves(log)).lines}
    assert found == {"run": 3, "run, a, validation": 1, "run, b, validation": 2}


@pytest.mark.parametrize(
    ("name", "start"), [("a.html", b"<!doctype"), ("a.png", b"\x89PNG"), ("a.svg", b"<?xml")]
)
def test_the_command_writes_each_format(command, trained_run, tmp_path, name, start):
    command("attention", trained_run, "A dog sleeps.", "--words", "--out", tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_masks_configs_and_models_display_readably(translator):
    from IPython.lib.pretty import pretty

    assert pretty(aj.causal_mask() & aj.padding_mask(np.array([True, True, False]))) == (
        "Mask(causal & padding[3])\n■ · ·\n■ ■ ·\n■ ■ ·"
    )
    assert "\nmodel.d_model = 48\n" in pretty(translator.config)
    assert f"{aj.models.count_parameters(translator.model):,} parameters" in pretty(translator)
