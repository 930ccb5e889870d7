"""The host's side of decoding: it picks the pools' shapes, packs their queues and sorts the results."""

import bisect
import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from attn_jax.data.batching.packing import Rows
from attn_jax.data.batching.sequences import Sequences
from attn_jax.decoding import Hypotheses, Rules
from attn_jax.decoding.loop import Strategy
from attn_jax.errors import UserError
from attn_jax.inference import slots
from attn_jax.inference.batches import bucket, places_in
from attn_jax.inference.predictor import Predictor, run
from attn_jax.inference.slots import Entries, Queue, Shape
from attn_jax.models import Decoder, Tokens
from attn_jax.ops.device import device_of
from attn_jax.parallel import hosts
from attn_jax.parallel.machine import free_bytes, memory_bytes
from attn_jax.parallel.mesh import whole_rows
from attn_jax.parallel.rules import batch_sharding, place

_AHEAD = 2  # queues
_OF_FREE_MEMORY = 0.5  # the rest is for reading sources, and for what XLA keeps meanwhile
_NARROWEST = 32  # tokens, for a job too small to repay a closer fit


class Sentence(NamedTuple):
    source: Sequence[int]
    start: int
    limit: int
    key: tuple[int, int]
    terms: Sequence[Sequence[int]] = ()


class Search(NamedTuple):
    strategy: Strategy
    rules: Rules
    limit_for: Callable[[int], int]
    """From a source's length at most, to an output's."""
    slots: int | None = None
    """On all devices together."""
    one_shape: bool = False


def decode_all(
    predictor: Predictor, sentences: Sequence[Sentence], search: Search
) -> list[Hypotheses]:
    """Each sentence's outputs.

    Caches are cut close at first. The few sentences that outgrow theirs start again among the next
    longer sources, and the last shape has room for every limit.
    """
    found, late = dict[int, Hypotheses](), list[int]()
    order = sorted(range(len(sentences)), key=lambda number: -len(sentences[number].source))
    worth = math.inf if search.one_shape else device_of(predictor.mesh).padding_worth_a_shape
    spans = list(_spans([len(sentences[number].source) for number in order], worth))
    if len(spans) == 1 and not search.one_shape:
        spans.insert(0, slice(0))
    for span in reversed(spans):
        if numbers := order[span] + late:
            own = [sentences[number] for number in numbers]
            shape = shape_for(predictor, own, search, roomy=span is spans[0])
            found.update(_through_pools(predictor, sentences, numbers, shape, search))
            late = [number for number in numbers if number not in found]
    return [found[number] for number in range(len(sentences))]


def _rounded(length: int) -> int:
    """Up to 16, 24, 32, 48, 64, 96 and so on."""
    whole = max(16, bucket(length))
    return whole * 3 // 4 if 16 < length <= whole * 3 // 4 else whole


def _spans(lengths: Sequence[int], worth: float) -> Iterator[slice]:
    """Of falling lengths. Much shorter sources get a shape of their own, if they spare enough padding."""
    start = 0
    for at in range(1, len(lengths)):
        wide, narrow = _rounded(lengths[start]), _rounded(lengths[at])
        if 2 * narrow <= wide and (len(lengths) - at) * (wide - narrow) >= worth:
            yield slice(start, at)
            start = at
    yield slice(start, len(lengths))


def shape_for(
    predictor: Predictor, sentences: Sequence[Sentence], search: Search, *, roomy: bool
) -> Shape:
    """One of a few, so that a like job finds its program compiled."""
    mesh, beams, device = predictor.mesh, search.strategy.width, device_of(predictor.mesh)
    shards, pools = whole_rows(1, mesh), slots.pools_on(mesh)
    each, longest = -(-len(sentences) // shards), max(len(s.source) for s in sentences)
    bulk = each * beams > device.free_rows
    source = _rounded(longest) if bulk else max(_NARROWEST, bucket(longest))
    output = search.limit_for(source)
    # A translation is seldom much longer than its source. A causal model mostly writes to its limit.
    if bulk and not (roomy or isinstance(predictor.model, Decoder)):
        output = min(output, _rounded(max(source, search.rules.min_length) + 1))

    # Several sentences to a slot leave little idle at the end, but a few rows cost no more than one.
    count = min(
        4 ** math.ceil(math.log(each, 4)), max(device.free_rows // beams, bucket(each + 1) // 8)
    )
    count = min(count, device.search_rows // beams, device.search_tokens // (source * beams))
    count = min(count, _slots_that_fit(predictor, source, output, beams))
    count = -(-search.slots // shards) if search.slots else max(1, count)
    row_length = max(source, min(2 * source, 128)) if bulk else source
    rows = max(1, min(count, device.source_tokens // row_length))
    terms = [term for sentence in sentences for term in sentence.terms]
    most = max(len(sentence.terms) for sentence in sentences), max(map(len, terms), default=0)
    room = (bucket(max(2, most[0])), bucket(max(8, most[1]))) if terms else (0, 0)
    prompt = source if search.rules.read_prompts and isinstance(predictor.model, Decoder) else 0
    count, rows = count * shards // pools, rows * shards // pools
    return Shape(count, source, output, rows, row_length, room, prompt)


def _through_pools(
    predictor: Predictor,
    sentences: Sequence[Sentence],
    numbers: list[int],
    shape: Shape,
    search: Search,
) -> Iterator[tuple[int, Hypotheses]]:
    """Leaves out those for which the shape has too little room."""
    _check_fits(predictor, shape, search.strategy.width)
    settings: dict[str, Any] = {"shape": shape, "strategy": search.strategy}
    pool, started = run(predictor, slots.empty, None, **settings), collections.deque[Any]()
    for queue in queues(sentences, numbers, shape, slots.pools_on(predictor.mesh)):
        placed = place(queue, batch_sharding(predictor.mesh))
        pool, left = run(
            predictor, slots.serve, pool, placed, donate=True, rules=search.rules, **settings
        )
        started.append(left)
        while len(started) > (0 if queue.last.any() else _AHEAD):
            tickets, found = hosts.to_host(started.popleft())
            for at in np.flatnonzero(tickets > 0):
                yield int(tickets[at]) - 1, Hypotheses(*(array[at] for array in found))


def queues(
    sentences: Sequence[Sentence], numbers: list[int], shape: Shape, pools: int
) -> Iterator[Queue]:
    """For all pools at once. They take turns, longest first, and so fall empty close together."""
    waiting = [numbers[pool::pools][::-1] for pool in range(pools)]
    while any(waiting):
        rows = [
            [_row(sentences, own, shape.row_length) for _ in range(shape.rows)] for own in waiting
        ]
        parts = [_queue(sentences, own, shape, last=not any(waiting)) for own in rows]
        yield jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _row(sentences: Sequence[Sentence], rising: list[int], room: int) -> list[int]:
    """Takes the longest that fits out of `rising`, again and again."""

    def length(number: int) -> int:
        return len(sentences[number].source)

    row, most = list[int](), places_in(room)
    while len(row) < most and (fitting := bisect.bisect_right(rising, room, key=length)):
        row.append(rising.pop(fitting - 1))
        room -= length(row[-1])
    return row


def _queue(
    sentences: Sequence[Sentence], rows: list[list[int]], shape: Shape, *, last: bool
) -> Queue:
    size = shape.rows * places_in(shape.row_length)
    table, keys = np.zeros((size, 6), np.int32), np.zeros((size, 2), np.uint32)
    terms, places, sources = np.full((size, *shape.terms), -1, np.int32), list[int](), list[Any]()
    for row, numbers in enumerate(rows):
        column = 0
        for nth, number in enumerate(numbers):
            at, (source, start, limit, key, own) = len(places), sentences[number]
            table[at], keys[at] = (number + 1, row, column, len(source), start, limit), key
            for term, ids in enumerate(own):
                terms[at, term, : len(ids)] = ids
            places.append(nth)
            sources.append(source)
            column += len(source)
    count = len(places)
    packed = Rows(
        shape.rows, shape.row_length, np.arange(count), table[:count, 1], np.array(places, int)
    )
    tokens = Tokens(*packed.fill(Sequences.of(sources)))
    return Queue(tokens, Entries._make((*table.T, keys, terms)), np.full(shape.rows, last))


def _slot_bytes(predictor: Predictor, source: int, output: int, beams: int) -> int:
    """On one device: a sentence's keys and values, the copy that reordering makes, and its logits."""
    members = getattr(predictor.model, "members", [predictor.model])
    device, total = device_of(predictor.mesh), 0
    for config in (member.config for member in members):
        numbers = config.decoder_layers * config.key_heads * (config.key_width + config.value_width)
        size = np.dtype(device.activations if config.dtype == "auto" else config.dtype).itemsize
        shares = math.gcd(config.key_heads, predictor.mesh.shape["tensor"])
        total += 2 * size * numbers * (source + output) // shares + 3 * 4 * (config.vocab_size or 0)
    return beams * total


def _slots_that_fit(predictor: Predictor, source: int, output: int, beams: int) -> int:
    """A power of two, so that a little less memory seldom means another program."""
    free = min(hosts.from_every_host(free_bytes(predictor.mesh)))
    return (
        bucket(int(_OF_FREE_MEMORY * free / _slot_bytes(predictor, source, output, beams)) + 1) // 2
    )


def _check_fits(predictor: Predictor, shape: Shape, beams: int) -> None:
    each = _slot_bytes(predictor, shape.source, shape.output, beams)
    needed = each * shape.slots * slots.pools_on(predictor.mesh)
    if device_of(predictor.mesh).shares_host_memory and needed > (memory_bytes() or math.inf):
        raise UserError(
            f"A beam of {beams} over {shape.source + shape.output} tokens does not fit in memory. "
            "Lower --beam or --batch-size."
        )
