"""Labels that a model never learned: a text gets that which it most entails (Yin et al., 2019)."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.special

from attn_jax.errors import UserError
from attn_jax.inference.predictor import Predictor
from attn_jax.tasks.encoder.base import text_logits
from attn_jax.tasks.encoder.classification import Classification, Prediction

_HYPOTHESIS = "This example is {}."


def classify(
    task: Classification,
    predictor: Predictor,
    texts: Sequence[str],
    labels: Sequence[str],
    hypothesis: str | None,
) -> list[Prediction]:
    """The softmax over the labels of the entailment logits. A lone label is set against contradiction."""
    own, hypothesis = [label.lower() for label in task.settings.labels], hypothesis or _HYPOTHESIS
    if (
        entails := next((n for n, name in enumerate(own) if name.startswith("entail")), None)
    ) is None:
        raise UserError(
            f"New labels need an NLI model, such as facebook/bart-large-mnli, with a class named "
            f"entailment. This one has {', '.join(task.settings.labels[:10])}."
        )
    if not labels or len(set(labels)) < len(labels) or not all(map(str.strip, labels)):
        raise UserError(f"Give one label or more, each once and none blank, not {list(labels)}.")
    if "{}" not in hypothesis:
        raise UserError(f"The hypothesis needs {{}} where a label goes, as in {_HYPOTHESIS!r}.")
    if not texts:
        return []
    pairs = [(text, hypothesis.replace("{}", label)) for text in texts for label in labels]
    numbers = np.repeat(predictor.numbers[: len(texts)], len(labels)).tolist()
    logits = dataclasses.replace(predictor, numbers=numbers).per_text(
        pairs, text_logits, name=task.name
    )
    if labels[1:]:
        found = scipy.special.softmax(logits[:, entails].reshape(len(texts), -1), axis=1)
    else:
        against = next((n for n, name in enumerate(own) if name.startswith("contra")), entails - 1)
        found = scipy.special.expit(logits[:, [entails]] - logits[:, [against]])
    return [Prediction.of(labels, row) for row in found]
