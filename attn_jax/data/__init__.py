"""From a user's files to rows of tokens. NumPy only."""

from attn_jax.data.tokenizers import Tokenizer

__all__ = ["Tokenizer"]
