"""The loop that all searches share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax.decoding import beam, constrained, single_path
from attn_jax.decoding.beam import Beam, take
from attn_jax.decoding.constrained import Constrained
from attn_jax.decoding.progress import Hypotheses, Progress, begin
from attn_jax.decoding.rules import Rules, penalise, restrict, stopped
from attn_jax.decoding.single_path import Greedy, Sampling
from attn_jax.ops.device import current_device
from attn_jax.ops.fast.folded import logsumexp

Strategy = Greedy | Sampling | Beam
Step = Callable[[Any, Int[Array, "batch beams"]], tuple[Float[Array, "batch beams vocab"], Any]]
Reorder = Callable[[Any, Int[Array, "batch beams"]], Any]


def search(
    step: Step,
    state: Any,
    strategy: Strategy,
    rules: Rules,
    *,
    length: int,
    limits: Int[ArrayLike, " batch"] | None = None,
    reorder: Reorder | None = None,
    key: PRNGKeyArray | None = None,
    prompts: Int[Array, "batch before"] | None = None,
) -> Hypotheses:
    """Writes up to `length` tokens for each sentence of a batch, in one `while_loop`.

    Args:
        step: `step(state, last_tokens)` gives the next logits and the next state.
        state: Any pytree, such as a `Cache`. Its first array has one row a sentence.
        limits: A lower limit than `length` for each sentence.
        reorder: For beam search: `reorder(state, parents)` is the state in which beam b goes on
            from beam `parents[:, b]`. By default, the state's own `reorder` method; without one,
            each array of the state must have the axes `[batch, beams, ...]`.
        key: For sampling.
        prompts: For the rules on repeats: the tokens before `rules.start`, after padding of -1.

    >>> follows = jnp.log(jnp.array([[0.1, 0.6, 0.3], [0.1, 0.1, 0.8], [0.0, 0.0, 1.0]]))
    >>> step = lambda state, tokens: (follows[tokens], state)
    >>> found = search(step, jnp.zeros(1), Greedy(), Rules(start=0, end=2), length=5)
    >>> found.tokens[0, 0, : found.lengths[0, 0]].tolist()
    [1, 2]
    """
    if limits is None:
        limits = jnp.full(len(jax.tree.leaves(state)[0]), length)
    limits = jnp.minimum(jnp.asarray(limits, jnp.int32), length)
    if key is None and isinstance(strategy, Sampling):
        raise ValueError("Sampling needs a random `key`.")
    shape = (limits.shape[0], 2)
    keys = jnp.zeros(shape, jnp.uint32) if key is None else jax.random.bits(key, shape, jnp.uint32)
    progress = begin(
        limits,
        keys,
        start=rules.start,
        length=length,
        beams=strategy.width,
        outputs=strategy.outputs,
        prompts=prompts,
    )
    return steps_while(
        lambda carry: ~carry[1].done.all(),
        lambda carry: one_token(step, carry[0], carry[1], strategy, rules, reorder=reorder),
        (state, progress),
    )[1].found


def steps_while(goes_on: Callable[[Any], Array], step: Callable[[Any], Any], carry: Any) -> Any:
    """A `while_loop` that may take a few steps too many, which must change nothing that is done."""
    count = current_device().tokens_between_looks

    def several(carry: Any) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, carry: step(carry), carry)

    return jax.lax.while_loop(goes_on, step if count == 1 else several, carry)


def one_token(
    step: Step,
    state: Any,
    progress: Progress,
    strategy: Strategy,
    rules: Rules,
    *,
    reorder: Reorder | None = None,
) -> tuple[Any, Progress]:
    """Takes each sentence that is not done one token further."""
    last = jnp.take_along_axis(progress.prefixes, progress.step[:, None, None], axis=2)
    logits, state = step(state, last[..., 0])
    logits = logits.astype(jnp.float32)
    # Normalised before the rules apply, so that a score is the model's own probability.
    log_sums = logsumexp(logits)
    broken = ~progress.done & (~(log_sums < jnp.inf) & (progress.log_probs > -jnp.inf)).any(axis=1)
    kind: Any = single_path
    if isinstance(strategy, Beam):
        kind = constrained if isinstance(strategy, Constrained) else beam
    if rules.repetition_penalty != 1:  # Transformers' beams have log-probabilities by now
        base = 0 if kind is single_path else log_sums[..., None]
        logits = base + penalise(logits - base, progress, rules.repetition_penalty)
    logits = restrict(logits, progress, rules)
    if rules.stops:  # an end that costs nothing
        ending = jnp.where(
            jnp.arange(logits.shape[-1]) == rules.ends[0], log_sums[..., None], -jnp.inf
        )
        logits = jnp.where(stopped(progress, rules), ending, logits)
    progress, parents = kind.extend(strategy, progress, logits, log_sums, rules.ends)
    # NaN loses every comparison, so a search would pass it by, and find nothing or nonsense.
    found = progress.found._replace(
        scores=jnp.where(broken[:, None], jnp.nan, progress.found.scores)
    )
    progress = progress._replace(found=found, done=progress.done | broken)
    return state if parents is None else (reorder or _reorder)(state, parents), progress


def _reorder(state: Any, parents: Int[Array, "batch beams"]) -> Any:
    if hasattr(state, "reorder"):
        return state.reorder(parents)
    return take(state, parents)
