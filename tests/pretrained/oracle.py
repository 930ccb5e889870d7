"""Runs the same text through our model and through Transformers."""

import jax
import numpy as np
from numpy.testing import assert_allclose

from attn_jax.models import Tokens
from attn_jax.tasks.encoder.base import token_logits
from tests.helpers import _Oracle, torch, transformers

sentence_transformers, seqeval = _Oracle("sentence_transformers"), _Oracle("seqeval.metrics")
sklearn = _Oracle("sklearn.metrics")
CLASSES = {
    "translation": "AutoModelForSeq2SeqLM",
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "classification": "AutoModelForSequenceClassification",
    "decoder_classification": "AutoModelForSequenceClassification",
    "regression": "AutoModelForSequenceClassification",
    "multi_label": "AutoModelForSequenceClassification",
    "tagging": "AutoModelForTokenClassification",
    "answering": "AutoModelForQuestionAnswering",
}


def peer_class(kind):
    return getattr(transformers, CLASSES[kind])


def open_peer(name, kind):
    model, loading = peer_class(kind).from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not loading["missing_keys"]
    return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(name)


def tokens_of(batch):
    types = batch["token_type_ids"].numpy() if "token_type_ids" in batch else None
    return Tokens.padded(
        batch["input_ids"].numpy(), batch["attention_mask"].numpy() == 1, types=types
    )


@jax.jit
def masked_lm_logits(model, tokens):
    head, places = model.heads["masked_lm"], np.indices(tokens.ids.shape)[1]
    return model.embedding.logits(head(model.encode(tokens), places), bias=head.bias[...])


def assert_same_logits(ours, peer, tokenizer, texts, atol=1e-3):
    """In one padded batch, with the same tokens. Returns the largest difference."""
    batch, kind = tokenizer(texts, padding=True, return_tensors="pt"), ours.config.task.kind
    valid = batch["attention_mask"].numpy() == 1
    frame = (
        ours.tokenizer.translation_frame if kind == "translation" else ours.tokenizer.encoder_frame
    )
    assert [frame.around(ids) for ids in ours.tokenizer.encode(texts)] == tokenizer(texts)[
        "input_ids"
    ]
    if kind.endswith("classification"):
        expected = peer(**batch).logits.log_softmax(-1).numpy()
        logits = np.log([list(guess.probabilities.values()) for guess in ours.classify(texts)])
    elif kind == "regression":
        expected, logits = peer(**batch).logits[:, 0].numpy(), np.array(ours.predict(texts))
    elif kind == "multi_label":
        expected = peer(**batch).logits.sigmoid().numpy()
        logits = np.array([list(found.probabilities.values()) for found in ours.classify(texts)])
    elif kind in ("tagging", "answering"):
        found = peer(**batch)
        expected = (found.logits if kind == "tagging" else torch.stack(found[:2], -1))[
            valid
        ].numpy()
        logits = ours.predictor.call(token_logits, tokens_of(batch), name=kind)[valid]
    elif kind == "masked_lm":
        expected, logits = (
            peer(**batch).logits[valid].numpy(),
            masked_lm_logits(ours.model, tokens_of(batch))[valid],
        )
    else:
        expected = peer(**batch, decoder_input_ids=batch["input_ids"]).logits[valid].numpy()
        logits = jax.jit(lambda model, tokens: model(tokens, tokens))(ours.model, tokens_of(batch))[
            valid
        ]
    assert_allclose(logits, expected, rtol=0, atol=atol)
    return float(abs(logits - expected).max())


def peer_outputs(peer, tokenizer, texts, **options):
    ids = peer.generate(**tokenizer(texts, padding=True, return_tensors="pt"), **options)
    return tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
