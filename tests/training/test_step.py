import functools

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.config import OptimizerConfig
from attn_jax.parallel import make_mesh
from attn_jax.tasks.mixture import Mixture
from attn_jax.training import local_gradient
from attn_jax.training.gradients import Loss, Objective, batch_gradient
from attn_jax.training.optimizer import learning_rate, make_optimizer
from attn_jax.training.splitting import Splitting
from attn_jax.training.step import Signals, initial_state, train_step
from tests.helpers import first_and_long, tiny, torch


def prepared(*overrides):
    mixture = Mixture(tiny(*overrides))
    mixture = mixture.prepared(mixture.make_tokenizer())
    rows = {"translation": mixture.tasks["translation"].batch(np.arange(48))}
    return mixture, jax.jit(mixture.random_weights)(jax.random.key(0)), rows


def gradient(function, mixture, weights, rows, microbatches):
    batch = jax.tree.map(lambda array: array.reshape(microbatches, -1, array.shape[1]), rows)
    with jax.set_mesh(make_mesh(mixture.config.mesh, mixture.config.model)):
        return jax.jit(functools.partial(function, mixture.objective()))(
            weights, {}, batch, jax.random.key(1)
        )


def assert_close(one, other):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-6), one, other)


def test_microbatches_of_unequal_weight_give_the_whole_batchs_gradient():
    mixture, weights, rows = prepared("model.dropout=0")
    rows["translation"].target.segments[:10] = 0
    assert_close(*(gradient(batch_gradient, mixture, weights, rows, parts) for parts in (1, 4)))


@pytest.mark.parametrize(
    "setting", first_and_long(["model.attention_dropout=0.2", "task.consistency=2"])
)
def test_the_cpus_fast_path_gives_the_plain_gradient_dropout_included(setting):
    inputs = prepared(setting)
    fast = functools.partial(local_gradient.batch_gradient, width=16)
    assert_close(gradient(fast, *inputs, 1), gradient(batch_gradient, *inputs, 1))


def test_updates_match_pytorchs_adamw_with_clipping():
    settings = (
        "schedule=constant",
        "warmup_steps=1",
        "learning_rate=0.1",
        "weight_decay=0.2",
        "clip_norm=1",
    )
    config = aj.load_config("base", *(f"optimizer.{setting}" for setting in settings))
    objective = Objective(
        lambda weights, rows, key: {"only": Loss((rows * weights["w"] ** 3).sum(), 2.0)},
        lambda name: 1,
        len,
        False,
    )
    first, ours = np.float32([[1, -2], [0.5, 3]]), make_optimizer(config.optimizer, {})
    state, theirs = (
        initial_state(config, ours, {"w": first}),
        torch.tensor(first, requires_grad=True),
    )
    adam = torch.optim.AdamW([theirs], 0.1, (0.9, 0.98), 1e-9, 0.2)
    for step in range(1, 5):
        signals = Signals(*map(np.array, (step, 100.0, 0.0, 0, np.uint32(0))))
        state, _ = train_step(
            config, objective, ours, Splitting(), state, np.full((1, 1), step), signals
        )
        adam.zero_grad()
        ((step * theirs**3).sum() / 2).backward()
        torch.nn.utils.clip_grad_norm_([theirs], 1)
        adam.step()
    assert_allclose(state.weights["w"], theirs.detach(), rtol=1e-5)


def test_the_papers_schedule():
    steps = np.array([1.0, 100, 4000, 100_000])
    expected = 512**-0.5 * np.minimum(steps**-0.5, steps * 4000**-1.5)
    assert_allclose(learning_rate(aj.load_config("base"), steps, 1e5, 0.0), expected, rtol=1e-5)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_decay_fits_steps_and_minutes_alike(schedule):
    config = tiny(
        f"optimizer.schedule={schedule}", "optimizer.learning_rate=1", "optimizer.warmup_steps=100"
    )
    steps = np.array([50.0, 100, 550, 1000])
    assert_allclose(learning_rate(config, steps, 1000.0, 0.0), [0.5, 1, 0.5, 0], atol=0.003)
    assert_allclose(
        learning_rate(config, steps, np.inf, steps / 1000), [0.5, 1, 0.5, 0], atol=0.003
    )


def test_muon_matches_pytorchs_on_the_layers_matrices_and_is_adam_elsewhere():
    rng, names = np.random.default_rng(0), ["encoder.layers.0.a.kernel", "embedding.table"]
    axes = dict(zip(names, [("embed", "mlp"), ("vocabulary", "embed")], strict=True))
    optimizer = make_optimizer(OptimizerConfig(kind="muon"), axes).rule
    weights = {name: np.zeros((24, 16), np.float32) for name in names}
    state, theirs = optimizer.init(weights), [torch.zeros(24, 16) for _ in names]
    peers = [
        torch.optim.Muon(theirs[:1], 1, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(theirs[1:], 1, (0.9, 0.98), 1e-9),
    ]
    for _ in range(3):
        gradients = {name: np.float32(rng.normal(size=(24, 16))) for name in names}
        directions, state = jax.jit(optimizer.update)(gradients, state, weights)
        # PyTorch orthogonalises in bfloat16.
        for name, tensor, peer, tolerance in zip(names, theirs, peers, (0.03, 1e-4), strict=True):
            tensor.zero_().grad = torch.tensor(gradients[name])
            peer.step()
            assert_allclose(directions[name], -tensor, atol=tolerance)


@pytest.mark.long
def test_the_consistency_loss_is_what_dropout_alone_causes():
    def losses(*settings):
        mixture, weights, rows = prepared(*settings)
        return jax.jit(mixture.objective().losses)(weights, rows, jax.random.key(0))

    same = losses("model.dropout=0", "task.consistency=1")
    assert_close(same["translation"], losses("model.dropout=0")["translation"])
    assert (
        abs(same["consistency"].total)
        < 1e-4
        < 1
        < losses("task.consistency=1")["consistency"].total
    )


def test_a_precision_for_the_sum_is_refused_where_the_compiler_does_that_sum():
    objective, mesh = Objective(None, None, None, True), AbstractMesh((2, 2), ("data", "fsdp"))
    with jax.sharding.use_abstract_mesh(mesh), pytest.raises(aj.UserError, match="every device"):
        local_gradient.applies(objective, "bfloat16")
