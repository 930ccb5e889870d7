"""The families of Hugging Face models that we read and write. Each is data: no code knows its name."""

from attn_jax.pretrained.families.bart import BART, MARIAN, PEGASUS
from attn_jax.pretrained.families.encoders import BERT, DISTILBERT, ROBERTA
from attn_jax.pretrained.families.t5 import T5

# An export takes the first that fits, so the stricter ones come before BERT.
FAMILIES = {f.model_type: f for f in (DISTILBERT, ROBERTA, BERT, T5, BART, MARIAN, PEGASUS)}
