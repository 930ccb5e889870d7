"""The built-in parts beside the paper's. Each uses only what a user's part may use: copy one to begin."""

from attn_jax.variants import delta, differential, experts, forgetting, latent, linear

__all__ = ["delta", "differential", "experts", "forgetting", "latent", "linear"]
