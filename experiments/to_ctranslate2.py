"""Converts a Hugging Face export of an encoder-decoder for CTranslate2. It needs no attn-jax.

    python experiments/to_ctranslate2.py EXPORT FOLDER

Our own models export as Marian or Pegasus. CTranslate2's converter takes the start token of those
families for granted, and would give other translations. So they are converted here as BART is.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

from ctranslate2.converters import transformers as converters


@converters.register_loader("MarianConfig")
class PostNorm(converters.BartLoader):
    architecture_name, pre_norm = "MarianMTModel", False

    def get_model_spec(self, model: Any) -> Any:
        model.config.normalize_before, model.config.normalize_embedding = self.pre_norm, False
        return super().get_model_spec(model)


@converters.register_loader("PegasusConfig")
class PreNorm(PostNorm):
    architecture_name, pre_norm = "PegasusForConditionalGeneration", True


def convert(export: str, folder: str) -> None:
    """The weights stay in float32. CTranslate2 can quantise them when it loads them."""
    converters.TransformersConverter(export).convert(folder)
    for tokenizer in Path(export).glob("tokenizer*.json"):
        shutil.copy(tokenizer, folder)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    convert(*sys.argv[1:])
