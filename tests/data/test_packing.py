import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from attn_jax.data.batching.packing import Packing
from attn_jax.data.batching.sequences import Sequences

PAIRS = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=80)


@given(PAIRS, st.integers(8, 40), st.sampled_from([1, 37]), st.sampled_from([None, 2]))
def test_every_usable_pair_comes_whole_and_exactly_once_an_epoch(pairs, length, scale, most):
    lengths, length = scale * np.array([(1, 1), *pairs]).T, length * scale
    sides = [Sequences.of([[index] * n for index, n in enumerate(side)]) for side in lengths]
    packing = Packing(list(lengths), length, most=most)
    usable = np.flatnonzero((lengths.min(0) > 0) & (lengths.max(0) <= length)).tolist()
    assert packing.empty + packing.too_long == len(pairs) + 1 - len(usable)
    for epoch in (0, 3):
        rows = packing.rows(np.arange(len(packing)) + epoch * len(packing))
        assert sorted(rows.examples) == usable
        assert rows.places.max() < (most or length)
        for side in sides:
            ids, segments, positions = rows.fill(side)
            assert (segments > 0).sum() == side.lengths[usable].sum()
            for example, row, place in zip(rows.examples, rows.rows, rows.places, strict=True):
                own = segments[row] == place + 1
                assert ids[row, own].tolist() == side[example].tolist()
                assert positions[row, own].tolist() == list(range(own.sum()))


def test_a_row_follows_from_its_number_and_epochs_and_seeds_differ():
    lengths = list(np.random.default_rng(0).integers(3, 15, size=(2, 2000)))
    packing, numbers = Packing(lengths, 64, seed=1), np.arange(5, 900, 7)

    def contents(packing, numbers):
        rows = packing.rows(np.array(numbers))
        return [rows.examples[rows.rows == row].tolist() for row in range(rows.height)]

    again = Packing(lengths, 64, seed=1)
    assert contents(packing, numbers) == [contents(again, [number])[0] for number in numbers]
    assert contents(packing, numbers) != contents(packing, numbers + len(packing))
    assert contents(packing, numbers) != contents(Packing(lengths, 64, seed=2), numbers)
    assert packing.fullness > 0.95
