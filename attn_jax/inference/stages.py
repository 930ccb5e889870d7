"""One batch's search, in stages. Between two, finished rows are dropped and the cache grows.

The outputs are those of `decoding.search` on the whole batch with a cache of full length.
"""

import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from attn_jax.decoding import Hypotheses, Rules
from attn_jax.decoding.loop import Strategy, advance
from attn_jax.decoding.progress import Progress, begin
from attn_jax.errors import UserError
from attn_jax.inference.predictor import Predictor, on_every_device, put, run
from attn_jax.models import Cache, Decoder, Transformer
from attn_jax.models.cache import prompt_steps
from attn_jax.models.embeddings import AnyArray
from attn_jax.ops.device import device_of
from attn_jax.ops.layout import constrain
from attn_jax.parallel.chips import memory_bytes
from attn_jax.parallel.mesh import whole_rows

SMALL = 16
"""Rows × beams. A step with fewer is little faster, since it is spent reading the weights."""
_SHORT = 128  # steps: a cache of this length is not worth compiling a shorter one for
_MARGIN = 4  # steps

State = tuple[Cache, Progress]


class Job(NamedTuple):
    memory: Float[AnyArray, "batch source d_model"]
    """For a `Decoder`: the ids of each prompt but its last."""
    valid: Bool[AnyArray, "batch source"]
    starts: Int[AnyArray, " batch"]
    """The first step's input."""
    limits: Int[AnyArray, " batch"]
    keys: UInt32[AnyArray, "batch 2"]


def fewer_rows(rows: int, beams: int) -> int:
    """Each shape is compiled, so they are far apart, unless a step's time grows with its rows."""
    return -(-rows // (2 if rows * beams > 4 * SMALL else 4))


def search_batch(
    predictor: Predictor, job: Job, strategy: Strategy, rules: Rules, longest: int, *, staged: bool
) -> Hypotheses:
    """Unless `staged`, rows are never dropped, and only a costly cache starts short."""
    width, rows, beams = job.valid.shape[1], len(job.limits), strategy.width

    def is_large() -> bool:
        return staged and rows > 1 and rows * beams > SMALL

    def is_costly() -> bool:
        return is_large() or beams > SMALL

    # A beam attends over the slots of all beams, so there a short cache saves the most.
    if is_costly():
        first = width if beams == 1 else width // 2
    elif beams > 1 and rows > SMALL:
        first = width
    else:
        first = max(_SHORT, 2 * width)
    length, prompt = min(longest, first), width * isinstance(predictor.model, Decoder)
    _check_fits(predictor, rows, beams, prompt + length)
    settings: dict[str, Any] = {"strategy": strategy, "rules": rules}
    state = run(
        predictor,
        _begin,
        put(job, predictor.mesh),
        length=length,
        longest=longest,
        strategy=strategy,
    )
    owners, results = np.arange(rows), None
    while True:
        target = fewer_rows(rows, beams) if is_large() else 0
        state, (report, steps) = run(
            predictor, _advance, state, donate=True, until_active=target, **settings
        )
        found, done = jax.tree.map(
            operator.itemgetter(slice(len(owners))), jax.tree.map(np.array, report)
        )
        results = results or found
        for result, array in zip(results, found, strict=True):
            result[owners] = array
        active = np.flatnonzero(~done)
        if not len(active):
            return results
        owners, rows = owners[active], target if len(active) <= target else rows
        # A search that has used little of its cache keeps it.
        grown = 2 * length if int(steps) + _MARGIN > length else length
        length = min(longest, grown if is_costly() else max(_SHORT, grown))
        _check_fits(predictor, rows, beams, prompt + length)
        kept = put(np.pad(active + 1, (0, rows - len(active))), predictor.mesh)
        state = run(predictor, _regroup, (state, kept), length=length)


def _check_fits(predictor: Predictor, rows: int, beams: int, length: int) -> None:
    model, slots = predictor.config.model, whole_rows(rows, predictor.mesh) * beams * length
    # For each slot and head: the cache's entries, and two arrays of scores.
    floats = model.decoder_layers * (model.key_width + model.value_width) + 2 * beams
    if device_of(predictor.mesh).shares_host_memory and 4 * slots * model.heads * floats > (
        memory_bytes() or math.inf
    ):
        raise UserError(
            f"A beam of {beams} over {length} tokens does not fit in memory. Lower --beam or --batch-size."
        )


def _begin(model: Transformer, job: Job, *, length: int, longest: int, strategy: Strategy) -> State:
    cache = model.start_from(job.memory, job.valid, length, beams=strategy.width)
    progress = begin(
        job.limits,
        job.keys,
        start=job.starts[:, None, None],
        length=longest,
        beams=strategy.width,
        outputs=strategy.outputs,
    )
    return _by_rows((cache, progress))


def _advance(
    model: Transformer, state: State, *, until_active: int, strategy: Strategy, rules: Rules
) -> tuple[State, tuple[tuple[Hypotheses, Array], Array]]:
    def pause(progress: Progress) -> Array:
        return (progress.step >= state[0].length - prompt_steps(state[0])) | (
            (~progress.done).sum() <= until_active
        )

    cache, progress = advance(model.step, *state, strategy, rules, pause=pause)
    return _by_rows((cache, progress)), on_every_device(
        ((progress.found, progress.done), progress.step)
    )


def _regroup(
    model: Transformer, inputs: tuple[State, Int[Array, " rows"]], *, length: int
) -> State:
    """`kept` numbers rows from 1, and 0 is a row of padding."""
    state, kept = inputs
    cache, progress = jax.tree.map(
        lambda array: array[jnp.maximum(kept - 1, 0)] if array.ndim else array, state
    )
    return _by_rows((cache.grow(prompt_steps(cache) + length), progress._replace(done=kept == 0)))


def _by_rows(state: Any) -> Any:
    return jax.tree.map(lambda a: constrain(a, 1 if a.ndim == 4 else None) if a.ndim else a, state)
