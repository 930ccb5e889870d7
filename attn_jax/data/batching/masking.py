"""BERT's pre-training examples: spans of documents, paired and masked afresh for every row."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from attn_jax.data.batching.packing import Packing, Rows
from attn_jax.data.batching.sampling import uniform
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.tokenizers import Tokenizer

CHOSEN, MASKED, RANDOM = 0.15, 0.8, 0.1
IS_NEXT, NOT_NEXT = range(2)


class MaskedRows(NamedTuple):
    ids: Int[np.ndarray, "rows length"]
    segments: Int[np.ndarray, "rows length"]
    positions: Int[np.ndarray, "rows length"]
    types: Int[np.ndarray, "rows length"]
    places: Int[np.ndarray, "rows chosen"]
    """Where the tokens to predict are."""
    labels: Int[np.ndarray, "rows chosen"]
    counted: Bool[np.ndarray, "rows chosen"]
    next_labels: Int[np.ndarray, "rows spans"]
    next_counted: Bool[np.ndarray, "rows spans"]

    @classmethod
    def blank(cls, length: int) -> "MaskedRows":
        chosen, spans = (1, int(CHOSEN * length) + 1), (1, max(1, length // 8))
        shapes = [(1, length)] * 4 + [chosen] * 3 + [spans] * 2
        types = [bool if name.endswith("counted") else np.int32 for name in cls._fields]
        return cls._make(map(np.zeros, shapes, types))


class MaskedText:
    """Cuts documents into spans that fit a row, and packs the short ones together.

    `lines` has an empty sequence wherever a document ends.
    """

    def __init__(
        self, lines: Sequences, tokenizer: Tokenizer, row_length: int, *, paired: bool, seed: int
    ) -> None:
        self.lines, self.tokenizer, self.paired, self.seed = lines, tokenizer, paired, seed
        self._blank = MaskedRows.blank(row_length)
        self._ordinary = np.setdiff1d(np.arange(tokenizer.size), list(tokenizer.special))
        framing = len(tokenizer.encoder_frame.around([], [] if paired else None))
        room, edges = row_length - framing, document_edges(lines)
        spans = -(-np.diff(edges) // room)
        self._documents = np.repeat(np.arange(len(spans)), spans)
        within = np.arange(spans.sum()) - np.repeat(spans.cumsum() - spans, spans)
        self._starts = edges[self._documents] + room * within
        self._ends = np.minimum(self._starts + room, edges[self._documents + 1])
        self.packing = Packing(
            [self._ends - self._starts + framing],
            row_length,
            seed=seed,
            most=self._blank.next_labels.shape[1],
        )

    def __len__(self) -> int:
        """Spans."""
        return len(self._starts)

    def fill(self, rows: Rows, numbers: Int[np.ndarray, " rows"]) -> MaskedRows:
        """Each row draws from a generator of its own, seeded by its number."""
        spans = self._blank.next_labels.shape[1]
        draws = np.zeros((rows.height, 3 * rows.length + 1 + 4 * spans))
        for row, number in enumerate(numbers):
            draws[row] = uniform([self.seed, number], draws.shape[1])
        for_spans = draws[:, -4 * spans :].reshape(rows.height, spans, 4)[rows.rows, rows.places]
        built = [self._example(*pair) for pair in zip(rows.examples, for_spans, strict=True)]
        examples, second_starts, next_labels = zip(*built, strict=True)

        ids, segments, positions = rows._replace(examples=np.arange(len(built))).fill(
            Sequences.of(examples)
        )
        starts, labels = (rows.table(values, spans) for values in (second_starts, next_labels))
        paired = rows.table(
            [len(e) > s for e, s in zip(examples, second_starts, strict=True)], spans
        )
        types = second_text(segments, positions, starts)
        places, answers, counted = self._mask(ids, segments != 0, draws)
        return MaskedRows(
            ids, segments, positions, types, places, answers, counted, labels, paired != 0
        )

    def _example(self, span: int, draws: Float[np.ndarray, " 4"]) -> tuple[list[int], int, int]:
        """The framed tokens, where the second text starts, and whether it is the next."""
        frame, ids = self.tokenizer.encoder_frame, self.lines.ids
        start, end = self._starts[span], self._ends[span]
        if not self.paired or end - start < 2:
            example = frame.around(ids[start:end].tolist())
            return example, len(example), IS_NEXT
        cut = second = self._cut(span, draws[0])
        if draws[1] < 0.5 and len(self) > 1:
            # From another document, if there is one; cut alike, so that its start tells nothing.
            own = np.searchsorted(self._documents, self._documents[span] + np.arange(2))
            first, after = own if own[1] - own[0] < len(self) else (span, span + 1)
            other = int(draws[2] * (len(self) - (after - first)))
            second = self._cut(other + (after - first) * (other >= first), draws[3])
        example = frame.around(ids[start:cut].tolist(), ids[second : second + end - cut].tolist())
        second_start = len(frame.before) + cut - start + len(frame.between)
        return example, second_start, IS_NEXT if second == cut else NOT_NEXT

    def _cut(self, span: int, draw: float) -> int:
        """Between two lines of the span, or if it has only one, anywhere."""
        start, end, offsets = self._starts[span], self._ends[span], self.lines.offsets
        first, after = offsets.searchsorted(start, "right"), offsets.searchsorted(end, "left")
        if first < after:
            return offsets[first + int(draw * (after - first))]
        return min(start + 1 + int(draw * (end - start - 1)), end - 1)

    def _mask(self, ids: np.ndarray, real: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, ...]:
        """Changes `ids`, and returns the places, their true tokens, and which of them count."""
        length, slots = ids.shape[1], self._blank.places.shape[1]
        eligible = real & ~np.isin(ids, list(self.tokenizer.special))
        # Rounded at random, so that short texts too get 15% on average.
        counts = (CHOSEN * eligible.sum(axis=1) + draws[:, 3 * length]).astype(int)
        places = np.where(eligible, draws[:, :length], 2).argsort(axis=1, kind="stable")[:, :slots]
        counted = np.arange(slots) < counts[:, None]
        labels = np.take_along_axis(ids, places, axis=1)
        action, pick = draws[:, length : length + slots], draws[:, 2 * length : 2 * length + slots]
        random = self._ordinary[(pick * len(self._ordinary)).astype(int)]
        shown = np.select(
            [~counted, action < MASKED, action < MASKED + RANDOM],
            [labels, np.full_like(labels, self.tokenizer.mask), random],
            labels,
        )
        np.put_along_axis(ids, places, shown, axis=1)
        return places.astype(np.int32), labels, counted


def document_edges(lines: Sequences) -> np.ndarray:
    """The offsets at which documents start, and the end of the last."""
    offsets = lines.offsets
    return np.union1d(offsets[[0, -1]], offsets[:-1][lines.lengths == 0])


def second_text(
    segments: Int[np.ndarray, "rows length"],
    positions: Int[np.ndarray, "rows length"],
    starts: Int[np.ndarray, "rows places"],
) -> Int[np.ndarray, "rows length"]:
    """BERT's token types: 1 from where each example's second text `starts`."""
    own_start = np.take_along_axis(starts, np.maximum(segments - 1, 0), axis=1)
    return ((segments != 0) & (positions >= own_start)).astype(np.int32)
