"""A researcher's task in one file: the number of words in a text."""

import numpy as np
from flax import nnx

from attn_jax.models import Tokens, weight
from attn_jax.models.heads import pool
from attn_jax.tasks import Loss, Task, places_in, register_task

LENGTH = 24


class Counter(nnx.Module):
    def __init__(self, width):
        self.direction = weight(np.zeros((width, 1), np.float32), "embed", None)

    def __call__(self, x):
        return (x @ self.direction[...])[..., 0]


def guesses(model, tokens, *, name, key=None):
    pooled = pool(model.encode(tokens, key=key), tokens, places_in(tokens.ids.shape[-1]))
    return model.heads[name](pooled)


@register_task("word_count")
class WordCount(Task):
    def texts(self):
        return self.records(self.data.train)

    def prepare(self, tokenizer):
        self.tokenizer, self.rows = tokenizer, self.records(self.data.train)
        self.unit = np.mean([len(text.split()) for text in self.rows])
        return str(len(self.rows))

    def head(self, rngs):
        return Counter(self.config.model.d_model)

    def batch(self, rows):
        texts = [self.rows[row % len(self.rows)] for row in rows]
        ids = np.zeros((len(rows), LENGTH), np.int32)
        segments = np.zeros_like(ids)
        for row, text in enumerate(texts):
            encoded = self.tokenizer.encode([text])[0][:LENGTH]
            ids[row, : len(encoded)], segments[row, : len(encoded)] = encoded, 1
        tokens = Tokens(ids, segments, segments * np.arange(LENGTH, dtype=np.int32))
        return tokens, np.float32([len(text.split()) for text in texts])

    def losses(self, model, batch, key):
        tokens, counts = batch
        guessed, real = guesses(model, tokens, name=self.name, key=key)[:, 0], counts > 0
        return {"count": Loss((real * (guessed - counts) ** 2).sum(), real.sum())}

    def predict(self, predictor, texts):
        return predictor.per_text(texts, guesses, name=self.name).tolist()

    def evaluate(self, predictor, split, *, quick=False):
        texts = self.records(split)
        errors = np.subtract(self.predict(predictor, texts), [len(t.split()) for t in texts])
        return {"loss": np.mean(errors**2), "relative_miss": np.abs(errors).mean() / self.unit}
