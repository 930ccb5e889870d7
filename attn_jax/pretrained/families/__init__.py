"""The families of Hugging Face models that we read and write. Each is data: no code knows its name."""

from attn_jax.pretrained.families.bart import BART, M2M_100, MARIAN, PEGASUS
from attn_jax.pretrained.families.decoders import GPT2, LLAMA, QWEN2, QWEN3
from attn_jax.pretrained.families.encoders import BERT, DISTILBERT, MPNET, ROBERTA, XLM_ROBERTA
from attn_jax.pretrained.families.modernbert import MODERNBERT
from attn_jax.pretrained.families.t5 import MT5, T5

# An export takes its model's own or the first that fits, so the stricter ones come before BERT.
FAMILIES = {
    f.model_type: f
    for f in (
        DISTILBERT,
        XLM_ROBERTA,
        ROBERTA,
        BERT,
        MPNET,
        MODERNBERT,
        T5,
        MT5,
        BART,
        MARIAN,
        PEGASUS,
        M2M_100,
        GPT2,
        LLAMA,
        QWEN2,
        QWEN3,
    )
}
