"""The families of Hugging Face models that we read and write. Each is data: no code knows its name."""

from attn_jax.pretrained.families.bart import BART, MARIAN, PEGASUS
from attn_jax.pretrained.families.encoders import BERT, DISTILBERT, ROBERTA, XLM_ROBERTA
from attn_jax.pretrained.families.modernbert import MODERNBERT
from attn_jax.pretrained.families.t5 import T5

# An export takes the first that fits, so the stricter ones come before BERT.
FAMILIES = {
    f.model_type: f
    for f in (DISTILBERT, XLM_ROBERTA, ROBERTA, BERT, MODERNBERT, T5, BART, MARIAN, PEGASUS)
}
