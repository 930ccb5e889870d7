"""The decoding program: a fixed number of slots, each with a sentence at a position of its own.

One call reads a queue of packed sources, and gives each the next slot that falls free. It returns
when the queue is empty, and the sentences in the slots go on in the next call. So Python need not
hear of a token, or of a sentence. On a GPU, XLA's own host code runs a loop, and waits for its
condition, so that is looked at only every few tokens. The outputs are those of `decoding.search`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Int, UInt32

from attn_jax.decoding import Hypotheses, Rules
from attn_jax.decoding.loop import Strategy, one_token, steps_while
from attn_jax.decoding.progress import Progress, begin
from attn_jax.models import Cache, Decoder, Tokens
from attn_jax.models.cache import map_past, prompt_history
from attn_jax.models.embeddings import AnyArray
from attn_jax.models.ensemble import Ensemble
from attn_jax.models.parts import activation_dtype
from attn_jax.ops.device import current_device
from attn_jax.ops.layout import constrain


class Shape(NamedTuple):
    """All that fixes the program's arrays, for one pool of slots."""

    slots: int
    source: int
    """Tokens of a source or a prompt, at most."""
    output: int
    """Tokens that there is room to write."""
    rows: int
    """Of a queue's packed sources."""
    row_length: int
    terms: tuple[int, int] = (0, 0)
    """The most terms of a sentence, and tokens of a term."""
    prompt: int = 0
    """Tokens of a prompt that the search keeps, if its rules look at them."""


class Entries(NamedTuple):
    """Sentences that wait."""

    tickets: Int[AnyArray, " n"]
    """What each is known by, from 1. After the last sentence, 0."""
    rows: Int[AnyArray, " n"]
    columns: Int[AnyArray, " n"]
    lengths: Int[AnyArray, " n"]
    starts: Int[AnyArray, " n"]
    """The first step's input."""
    limits: Int[AnyArray, " n"]
    keys: UInt32[AnyArray, "n 2"]
    terms: Int[AnyArray, "n terms tokens"]


class Queue(NamedTuple):
    sources: Tokens
    entries: Entries
    last: Bool[AnyArray, " rows"]
    """No queue follows, so all sentences are to be finished. Repeated, to be split as rows are."""


class Pool(NamedTuple):
    cache: Cache
    progress: Progress
    tickets: Int[Array, " slots"]
    """Of each slot's latest sentence. Negative, if that ran out of room before its limit."""


class Finished(NamedTuple):
    tickets: Int[Array, " n"]
    found: Hypotheses


def pools_on(mesh: Any) -> int:
    """A device with the whole model has a pool of its own, and waits for no other."""
    return mesh.size if mesh.size == mesh.shape["data"] else 1


def cache_rows(beams: int, device: Any) -> int:
    """For a sentence. Beams share one row, until reading each other's keys costs more than copying."""
    return 1 if beams <= device.widest_shared_beam else beams


def empty(model: Any, _: None, *, shape: Shape, strategy: Strategy) -> Pool:
    """All the mesh's pools, one after the other."""
    slots = shape.slots * pools_on(jax.sharding.get_abstract_mesh())
    copies = cache_rows(strategy.width, current_device())
    described = jax.eval_shape(
        lambda: _cache(model, shape, slots * copies, strategy.width // copies)
    )
    cache = jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), described)
    none = jnp.zeros(slots, jnp.int32)
    keys, terms = jnp.zeros((slots, 2), jnp.uint32), jnp.zeros((slots, *shape.terms), jnp.int32)
    nobody = Entries(none, none, none, none, none, none, keys, terms)
    progress = _begin(nobody, jnp.zeros((1, 1), jnp.int32), shape, strategy)
    return _by_rows(Pool(cache._replace(steps=jnp.repeat(none, copies)), progress, none))


def serve(model: Any, pool: Pool, queue: Queue, **settings: Any) -> tuple[Pool, Finished]:
    """Takes in a queue for each pool. Returns the pools, and the sentences that have left them."""
    work: Any = functools.partial(_serve, **settings)
    if pools_on(jax.sharding.get_abstract_mesh()) == 1:
        return _by_rows(work(model, pool, queue))
    whole, own = PartitionSpec(), PartitionSpec(("data", "fsdp"))
    return jax.shard_map(work, in_specs=(whole, own, own), out_specs=own, check_vma=False)(
        model, pool, queue
    )


def _serve(
    model: Any, pool: Pool, queue: Queue, *, shape: Shape, strategy: Strategy, rules: Rules
) -> tuple[Pool, Finished]:
    waiting, read = (queue.entries.tickets != 0).sum(), _read(model, queue.sources, shape)

    def unfinished(pool: Pool, taken: Array) -> Array:
        return (taken < waiting) | (queue.last[0] & ~pool.progress.done.all())

    def has_place(pool: Pool, taken: Array) -> Array:
        return (taken < waiting) & pool.progress.done.any()

    def fill_and_write(carry: tuple[Pool, Array, Finished]) -> tuple[Pool, Array, Finished]:
        pool, taken, left = jax.lax.while_loop(
            lambda carry: has_place(*carry[:2]),
            lambda carry: _admit(model, *carry, queue, read, shape, strategy),
            carry,
        )
        pool = steps_while(
            lambda pool: unfinished(pool, taken) & ~has_place(pool, taken),
            lambda pool: _step(model, pool, shape, strategy, rules),
            pool,
        )
        return pool, taken, left

    # A sentence leaves when the next takes its slot, and so has that one's place among the results.
    left = jax.tree.map(
        lambda array: jnp.zeros((len(queue.entries.tickets), *array.shape[1:]), array.dtype),
        Finished(pool.tickets, pool.progress.found),
    )
    pool, _, left = jax.lax.while_loop(
        lambda carry: unfinished(*carry[:2]), fill_and_write, (pool, jnp.int32(0), left)
    )
    others = Finished(jnp.where(queue.last[0], pool.tickets, 0), pool.progress.found)
    return pool, jax.tree.map(lambda *both: jnp.concatenate(both), left, others)


def _step(model: Any, pool: Pool, shape: Shape, strategy: Strategy, rules: Rules) -> Pool:
    cache, progress, tickets = pool
    copies = len(cache.steps) // len(tickets)

    def step(cache: Cache, ids: Array) -> tuple[Array, Cache]:
        logits, cache = model.step(cache, ids.reshape(-1, cache.beams))
        return logits.reshape(*ids.shape, -1), cache

    def copy_rows(cache: Cache, parents: Array) -> Cache:
        rows = (parents + copies * jnp.arange(len(parents))[:, None]).ravel()
        return cache._replace(past=jax.tree.map(lambda array: array[rows], cache.past))

    # An idle slot stays at the start. Past the end it would fill the cache with NaN.
    cache = cache._replace(steps=jnp.where(jnp.repeat(progress.done, copies), 0, cache.steps))
    cache, progress = one_token(
        step, cache, progress, strategy, rules, reorder=copy_rows if copies > 1 else None
    )
    full = ~progress.done & (progress.step >= shape.output)
    return Pool(
        cache, progress._replace(done=progress.done | full), jnp.where(full, -tickets, tickets)
    )


def _admit(
    model: Any,
    pool: Pool,
    taken: Int[Array, ""],
    left: Finished,
    queue: Queue,
    read: Any,
    shape: Shape,
    strategy: Strategy,
) -> tuple[Pool, Array, Finished]:
    """Moves the next few entries into free slots. An index past an array's end writes nothing."""
    entries = queue.entries
    count, end = min(current_device().admitted_together, shape.slots), len(entries.tickets)
    (free,) = jnp.nonzero(pool.progress.done, size=count, fill_value=shape.slots)
    places = taken + jnp.arange(count, dtype=jnp.int32)
    new = jax.tree.map(lambda array: array[places], entries)
    moves = (free < shape.slots) & (places < end) & (new.tickets != 0)
    free, places = jnp.where(moves, free, shape.slots), jnp.where(moves, places, end)

    leaving = jax.tree.map(lambda array: array[free], Finished(pool.tickets, pool.progress.found))
    pool = Pool(
        _with_sources(model, pool.cache, free, new, read, shape),
        _put(pool.progress, free, _begin(new, queue.sources.ids, shape, strategy)),
        _put(pool.tickets, free, new.tickets),
    )
    return pool, taken + moves.sum(dtype=jnp.int32), _put(left, places, leaving)


def _with_sources(
    model: Any,
    cache: Cache,
    free: Int[Array, " n"],
    new: Entries,
    read: Any,
    shape: Shape,
) -> Cache:
    """What a slot's last sentence has left in it stays there, hidden by the masks."""
    copies = len(cache.steps) // shape.slots
    rows = (copies * free[:, None] + jnp.arange(copies)).ravel()
    new = jax.tree.map(lambda array: jnp.repeat(array, copies, axis=0), new)

    def own(packed: Array) -> Array:
        columns = new.columns[:, None] + jnp.arange(shape.source)
        found = packed.at[new.rows[:, None], columns].get(mode="clip")
        return found.swapaxes(1, 2)

    sources, beams = jax.tree.map(own, read), cache.beams
    if cache.memory:
        steps, fresh = jnp.zeros_like(new.lengths), _cache(model, shape, len(rows), beams).past
        valid = jnp.arange(shape.source) < new.lengths[:, None]
        cache = cache._replace(
            memory=_put(cache.memory, rows, sources),
            memory_valid=_put(cache.memory_valid, rows, valid),
        )
    else:
        steps = jnp.maximum(new.lengths - 1, 0)  # a prompt's last token is the first step's input
        fresh = model.decoder.past_after(sources, steps, beams, cache.length)

    def with_prompts(slots: Array, prompts: Array) -> Array:
        return slots if cache.memory else _put(slots, jnp.s_[rows, :, : prompts.shape[2]], prompts)

    return cache._replace(
        past=map_past(with_prompts, lambda old, own: _put(old, rows, own), cache.past, fresh),
        history=_put(cache.history, rows, prompt_history(steps, cache.length, beams)),
        steps=_put(cache.steps, rows, steps),
    )


def _read(model: Any, sources: Tokens, shape: Shape) -> Any:
    """What each layer keeps of packed rows, with heads after positions, as they are made."""
    if isinstance(model, Decoder):
        read = model.decoder.read(model.embedding(sources.ids), sources)
    else:
        read = model.start_from(model.encode(sources), sources.segments, shape.output).memory
    return jax.tree.map(lambda a: a.swapaxes(1, 2), read)


def _cache(model: Any, shape: Shape, rows: int, beams: int) -> Cache:
    members = list(model.members) if isinstance(model, Ensemble) else [model]
    dtype = activation_dtype(members[0].config)
    if isinstance(model, Decoder):
        room = shape.source + shape.output
        past, history = model.decoder.empty_past(rows, beams, room), (rows, beams, room * beams)
        return Cache((), jnp.zeros((rows, 0), bool), past, jnp.zeros(history, bool), jnp.int32(0))
    memory = jnp.zeros((rows, shape.source, sum(each.config.d_model for each in members)), dtype)
    return model.start_from(memory, jnp.zeros(memory.shape[:2], bool), shape.output, beams=beams)


def _begin(new: Entries, sources: AnyArray, shape: Shape, strategy: Strategy) -> Progress:
    places = new.lengths[:, None] - 1 + jnp.arange(-shape.prompt, 0)
    prompts = jnp.asarray(sources)[new.rows[:, None], new.columns[:, None] + places]
    return begin(
        new.limits,
        new.keys,
        start=new.starts[:, None, None],
        length=shape.output,
        beams=strategy.width,
        outputs=strategy.outputs,
        terms=new.terms,
        prompts=jnp.where(places >= 0, prompts, -1),
    )


def _put(arrays: Any, index: Any, parts: Any) -> Any:
    return jax.tree.map(lambda array, part: array.at[index].set(part, mode="drop"), arrays, parts)


def _by_rows(state: Any) -> Any:
    return jax.tree.map(lambda array: constrain(array, 1 if array.ndim == 4 else None), state)
