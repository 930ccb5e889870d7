"""Text files, TensorFlow Datasets, tokenizers and packing. NumPy only."""

from attn_jax.data.files.text import read_lines
from attn_jax.data.packing import Packing, Rows
from attn_jax.data.sequences import Sequences
from attn_jax.data.tokenizers import Tokenizer, load_tokenizer, train_tokenizer

__all__ = [
    "Packing",
    "Rows",
    "Sequences",
    "Tokenizer",
    "load_tokenizer",
    "read_lines",
    "train_tokenizer",
]
