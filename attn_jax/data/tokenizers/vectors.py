"""Word vectors in the text formats of word2vec and GloVe."""

import numpy as np
from jaxtyping import Float

from attn_jax import notices
from attn_jax.data.files.text import read_lines
from attn_jax.data.tokenizers import Tokenizer
from attn_jax.errors import UserError


def with_vectors(
    table: Float[np.ndarray, "vocab width"],
    path: str,
    tokenizer: Tokenizer,
    *,
    encoding: str | None,
) -> Float[np.ndarray, "vocab width"]:
    """`table`, with the file's vector in the row of each token that is a word of the file.

    A token that the file has only in lower case gets that vector.
    """
    width, exact, folded = table.shape[1], dict[str, list[int]](), dict[str, list[int]]()
    for token in set(range(tokenizer.size)) - tokenizer.special:
        word = tokenizer.decode([token]).strip()
        exact.setdefault(word, []).append(token)
        folded.setdefault(word.lower(), []).append(token)
    found: list[dict[int, np.ndarray]] = [{}, {}]
    first = True
    for number, line in enumerate(read_lines(path, encoding=encoding), 1):
        word, _, rest = line.replace("\t", " ").strip(" ").partition(" ")
        if not word or (first and word.isdigit() and rest.isdigit()):
            continue  # word2vec starts with the number of words and their width
        if not (first or word in exact or word in folded):
            continue
        try:
            vector = np.array(rest.split(), np.float32)
        except ValueError:
            if not first and len(rest.split()) > width:
                continue  # GloVe has a few words with spaces in them
            raise UserError(f"{path}, line {number}, is not a word followed by numbers.") from None
        if len(vector) != width or not np.isfinite(vector).all():
            raise UserError(
                f"{path}, line {number}, has {np.isfinite(vector).sum()} finite numbers, and "
                f"model.d_model is {width}. They must be equal."
            )
        first = False
        for rows, tokens in zip(found, (folded, exact), strict=True):
            rows.update(dict.fromkeys(tokens.get(word, []), vector))
    vectors = found[0] | found[1]
    if not vectors:
        raise UserError(f"{path} has no word of the vocabulary. Is it for another language?")
    notices.say(f"{path} has vectors for {len(vectors):,} of {tokenizer.size:,} tokens.")
    table = table.copy()
    table[list(vectors)] = list(vectors.values())
    return table
