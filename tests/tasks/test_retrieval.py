"""Negatives and scores in contrastive training, against sentence-transformers and brute force."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import special

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data import examples
from attn_jax.tasks.mixture import Mixture
from tests.helpers import _Oracle, generated, tiny, torch, write_lines
from tests.pretrained.oracle import sentence_transformers

losses = _Oracle("sentence_transformers.sentence_transformer.losses")
TEXTS = list(dict.fromkeys(english for english, _ in generated("train", 60)))
MPNET = "sentence-transformers/all-mpnet-base-v2"


def loss_and_embed(folder, rows, model=None):
    """Of one batch with all the rows."""
    path = write_lines(folder / "pairs.jsonl", map(json.dumps, rows))
    config = tiny(
        "task.kind=contrastive", "data.corpus=none", f"data.path={path}", "data.row_length=64"
    )
    if model is not None:
        config = aj.config.Config(
            **{k: getattr(model.config, k) for k in ("model", "task", "embed")}, data=config.data
        )
    mixture = Mixture(config)
    tokenizer = model.tokenizer if model else mixture.make_tokenizer()
    (task,) = (mixture := mixture.prepared(tokenizer)).tasks.values()
    network = model.model if model else nnx.jit(mixture.build_model)(jax.random.key(0))
    predictor = aj.tasks.Predictor(
        network, tokenizer, mixture.config, aj.parallel.make_mesh(config.mesh, config.model)
    )
    batch = task.batch(np.arange(task.rows_per_epoch()))
    total, weight = jax.jit(task.losses)(network, batch, None)["contrastive"]
    return float(total / weight), lambda texts: task.embed(predictor, texts)


def test_negatives_of_any_number_join_the_choice_but_never_as_copies_of_a_right_answer(tmp_path):
    t = TEXTS
    rows = [
        (t[0], t[1], [t[2], t[3]]),
        (t[4], t[5], []),
        (t[0], t[6], [t[7]]),
        (t[8], t[1], [t[6], t[4]]),
    ]
    found, embed = loss_and_embed(
        tmp_path, [dict(zip(("query", "pos", "neg"), row, strict=True)) for row in rows]
    )
    vectors, expected = dict(zip(t, embed(t), strict=True)), []
    for first, second, _ in rows:
        right = {first, *(b for a, b, _ in rows if a == first)}
        others = [text for _, b, wrong in rows for text in (b, *wrong) if text not in right]
        scores = np.array([vectors[first] @ vectors[text] for text in (second, *others)]) / 0.05
        expected.append(-special.log_softmax(scores)[0])
    assert found == pytest.approx(np.mean(expected), abs=1e-4)


@pytest.mark.long
def test_mpnet_and_both_losses_are_those_of_sentence_transformers(tmp_path):
    peer, ours = (
        sentence_transformers.SentenceTransformer(MPNET, device="cpu").eval(),
        aj.load(MPNET),
    )
    texts = [*TEXTS[:20], " ".join(TEXTS)]  # the last is past the longest distance, and is cut
    difference = abs(ours.embed(texts) - peer.encode(texts)).max()
    columns = {
        name: TEXTS[6 * n : 6 * n + 6]
        for n, name in enumerate(("anchor", "positive", "negative_1", "negative_2"))
    }
    scores = [0.1, 4, 2.5, 2.5, 5, 0]
    features = [peer.preprocess(each) for each in columns.values()]
    expected = [
        losses.MultipleNegativesRankingLoss(peer)(features, None).item(),
        losses.CoSENTLoss(peer)(features[:2], torch.tensor(scores)).item(),
    ]
    tables = (
        columns,
        {"sentence1": columns["anchor"], "sentence2": columns["positive"], "score": scores},
    )
    rows = (
        [dict(zip(each, row, strict=True)) for row in zip(*each.values(), strict=True)]
        for each in tables
    )
    found = [loss_and_embed(tmp_path / str(n), each, ours)[0] for n, each in enumerate(rows)]
    print(difference, found, expected)
    assert difference < 1e-4
    assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (
            ["premise,hypothesis,label", "a b,c d,0", "e f,g h,1", "i j,k l,2"],
            "has a class or an id for each pair",
        ),
        (["premise,hypothesis,label", "a b,c d,1", "e f,g h,2", "i j,k l,3"], "has a class"),
        (["17\ta b\tc d", "4\te f\tg h", "250\ti j\tk l"], "or an id for each pair"),
        (["a b\tc d\te f", "g h\ti j\tk l"], "anchor, positive and negative"),
        (
            ["anchor,positive,negative,score", "a b,c d,e f,1", "g h,i j,k l,0.5"],
            "both scores and negatives",
        ),
        (
            ["anchor\tpositive\tnegatives", "a b\tc d\t['e f']", "g h\ti j\t['k l', 3]"],
            "line 3, has .* where a text is due",
        ),
        (
            ["text1,text2,score", "a b,c d,1", "e f,g h,0.5", "i j,k l,2", "m n,o p,high"],
            "line 5, has 'high'",
        ),
    ],
)
def test_a_table_that_would_be_misread_is_refused(tmp_path, lines, words):
    data = DataConfig(path=str(write_lines(tmp_path / "a.csv", lines)))
    with pytest.raises(aj.UserError, match=words):
        list(examples.TEXT_PAIRS.open(data, data.train))


def test_a_list_of_positives_needs_no_negatives(tmp_path):
    rows = [{"query": "a b", "pos": ["c d", "e f"]}, {"query": "g h", "pos": ["i j"]}]
    data = DataConfig(path=str(write_lines(tmp_path / "a.jsonl", map(json.dumps, rows))))
    found = list(examples.TEXT_PAIRS.open(data, data.train))
    assert found == [("a b", "c d"), ("a b", "e f"), ("g h", "i j")]
