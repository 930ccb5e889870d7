import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attn_jax.models import Tokens, named_weights
from tests.helpers import small_model, torch

peer = pytest.importorskip("experiments.benchmarks.torch_model", reason="needs the oracles extra")
TorchTransformer, as_state_dict = peer.TorchTransformer, peer.as_state_dict

BASE = {"encoder_layers": 6, "decoder_layers": 6, "d_model": 512, "d_ff": 2048, "heads": 8}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(
    "settings",
    [pytest.param(BASE, marks=pytest.mark.long), {}, {"pre_norm": True}],
    ids=["base", "post-norm", "pre-norm"],
)
def test_logits_and_gradients_match_torch_transformer(settings):
    model = small_model(vocab_size=101, dropout=0, **settings)
    source, target, labels = np.random.default_rng(0).integers(101, size=(3, 2, 7))
    source_valid, target_valid = np.arange(7) < np.array([[[7], [4]], [[5], [7]]])
    tokens = Tokens.padded(source, source_valid), Tokens.padded(target, target_valid)

    def loss(model):
        return model.loss(*tokens, labels, smoothing=0.1) / target_valid.sum()

    logits, gradients = jax.jit(lambda model: (model(*tokens), jax.grad(loss)(model)))(model)

    peer = TorchTransformer(model.config)
    peer.load_state_dict(as_state_dict(named_weights(model), model.config))
    expected = peer(*map(torch.tensor, (source, ~source_valid, target)))[target_valid]
    torch.nn.functional.cross_entropy(
        expected, torch.tensor(labels[target_valid]), label_smoothing=0.1
    ).backward()
    assert_allclose(logits[target_valid], expected.detach(), atol=1e-4)
    gradients = as_state_dict(named_weights(gradients), model.config)
    for name, parameter in peer.named_parameters():
        assert_allclose(gradients[name], parameter.grad, atol=1e-4, err_msg=name)
