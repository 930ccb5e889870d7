"""What a model learns: translation, a kind of pre-training, an encoder's job, or a task of your own."""

from attn_jax.data.files.splits import MissingSplit
from attn_jax.inference.batches import places_in
from attn_jax.inference.predictor import Predictor
from attn_jax.tasks import (  # noqa: F401  (they register themselves)
    answering,
    causal_lm,
    classification,
    contrastive,
    denoising,
    masked_lm,
    multi_label,
    regression,
    span_corruption,
    tagging,
    translation,
)
from attn_jax.tasks.base import Task, register_task
from attn_jax.training.gradients import Loss

__all__ = ["Loss", "MissingSplit", "Predictor", "Task", "places_in", "register_task"]
