"""Text in and text out, from a run, an exported folder or a Hugging Face model."""

from attn_jax.inference.translating import Candidate
from attn_jax.pipelines.inspected import Ran
from attn_jax.pipelines.loading import load
from attn_jax.pipelines.options import Options
from attn_jax.pipelines.pipeline import Pipeline
from attn_jax.tasks.encoder.answering import Answer
from attn_jax.tasks.encoder.classification import Prediction
from attn_jax.tasks.encoder.masked_lm import Guess
from attn_jax.tasks.encoder.multi_label import Labels
from attn_jax.tasks.encoder.tagging import Entity

__all__ = [
    "Answer",
    "Candidate",
    "Entity",
    "Guess",
    "Labels",
    "Options",
    "Pipeline",
    "Prediction",
    "Ran",
    "load",
]
