"""What a model learns: translation, a kind of pre-training, an encoder's job, or a task of your own."""

from attn_jax.data.files.splits import MissingSplit
from attn_jax.inference.batches import places_in
from attn_jax.inference.predictor import Predictor
from attn_jax.tasks.base import Task, register_task
from attn_jax.tasks.decoder import causal_lm, copying, recall  # noqa: F401  (they register themselves)
from attn_jax.tasks.encoder import (  # noqa: F401  (they register themselves)
    answering,
    classification,
    contrastive,
    masked_lm,
    multi_label,
    regression,
    tagging,
)
from attn_jax.tasks.encoder_decoder import denoising, span_corruption, translation  # noqa: F401  (they register themselves)
from attn_jax.training.gradients import Loss

__all__ = ["Loss", "MissingSplit", "Predictor", "Task", "places_in", "register_task"]
