import json

import jax
import numpy as np
import pytest

import attn_jax as aj
from attn_jax.models import Tokens
from tests.helpers import generated, once, shared, write_lines


@pytest.fixture(scope="module")
def run():
    def train(folder):
        lines = (line for pair in generated("train", 200) for line in (*pair, ""))
        text = write_lines(folder.with_name("short-documents.txt"), lines)
        sizes = (
            "model.d_model=16",
            "model.d_ff=16",
            "model.decoder_layers=1",
            "tokenizer.size=400",
        )
        short = (
            "data.row_length=16",
            "model.max_length=16",
            "train.steps=3",
            "train.validate_every=0",
        )
        aj.train(aj.load_config("gpt-micro", f"data.path={text}", *sizes, *short), folder)

    return once("lengths-run", train)


def test_every_length_scores_the_same_tokens_in_windows_that_run_across_documents(run, tmp_path):
    documents = [english for english, _ in generated("val", 3)]
    path, model = write_lines(tmp_path / "text.txt", ["\n\n".join(documents)]), aj.load(run)
    tokenizer, found = model.tokenizer, model.evaluate_lengths([48, 8], path)
    encoded = tokenizer.encode(documents)
    labels = [token for ids in encoded for token in (*ids, tokenizer.end)]
    inputs = [
        token for ids in encoded for token in ((*tokenizer.before_prompt, tokenizer.end)[0], *ids)
    ]
    assert found.tokens == len(labels) > 48

    for length in (8, 48):
        windows = np.pad(inputs, (0, -len(inputs) % length)).reshape(-1, length)
        logits = jax.jit(lambda model, ids: model(Tokens.padded(ids)))(model.model, windows)
        losses = -np.asarray(jax.nn.log_softmax(logits)).reshape(-1, tokenizer.size)[
            range(len(labels)), labels
        ]
        assert found.loss[length] == pytest.approx(losses.mean(), abs=1e-5)
    assert found.by_position == pytest.approx([losses[n::48].mean() for n in range(48)], abs=1e-5)


def test_the_command(run, command, tmp_path):
    out, _ = command(
        "evaluate", run, "--length", "48", "--by-position", "--out", tmp_path / "a.html"
    )
    assert "trained at 16" in out
    assert "33-48" in out
    assert "<polyline" in (tmp_path / "a.html").read_text()
    assert list(json.loads(command("evaluate", run, "--length", "48", "--json")[0])["loss"]) == [
        "48"
    ]
    for words, message in (
        (["--length", "100000"], "too few for a length of 100,000"),
        (["--length", "0"], "at least 1"),
        (["--length", "8", "--beam", "2"], "takes no --beam"),
        (["--by-position", "--out", "a.txt"], "must end in"),
    ):
        assert message in command("evaluate", run, *words, status=2)[1]


def test_other_models_are_refused(translator):
    with pytest.raises(aj.UserError, match="cannot be scored by length"):
        translator.evaluate_lengths([8])


@pytest.mark.long
def test_alibi_holds_its_loss_on_longer_texts_and_sinusoids_do_not(tmp_path):
    def rise(positions):
        keys = (f"data.path={shared('wikitext2') / 'valid.txt'}", f"model.positions={positions}")
        config = aj.load_config("gpt-micro", *keys)
        loss = aj.load(aj.train(config, tmp_path / positions)).evaluate_lengths([128, 1024]).loss
        return loss[1024] - loss[128]

    assert rise("alibi") < 0.01 < 0.05 < rise("sinusoidal")
