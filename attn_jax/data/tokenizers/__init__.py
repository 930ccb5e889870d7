"""Text to token ids and back."""

from attn_jax.data.tokenizers.base import Frame, Tokenizer
from attn_jax.data.tokenizers.loading import load_tokenizer
from attn_jax.data.tokenizers.training import train_tokenizer

__all__ = ["Frame", "Tokenizer", "load_tokenizer", "train_tokenizer"]
