from attn_jax.data.files.text import *  # noqa: F403
