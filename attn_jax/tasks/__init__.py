"""What a model learns: translation, masked LM, classification, or a task of your own."""

from attn_jax.tasks.base import Task, register_task
from attn_jax.tasks.classification import Classification
from attn_jax.tasks.inference import Predictor
from attn_jax.tasks.masked_lm import MaskedLM
from attn_jax.tasks.translation import Translation
from attn_jax.training.gradients import Loss

__all__ = [
    "Classification",
    "Loss",
    "MaskedLM",
    "Predictor",
    "Task",
    "Translation",
    "register_task",
]
