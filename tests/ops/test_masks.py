import functools
import operator

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import attn_jax as aj

N = 5


def lists(elements, size=N):
    return st.lists(elements, min_size=size, max_size=size).map(np.array)


# Each is a mask, and its meaning written out.
MASKS = st.one_of(
    st.just((aj.causal_mask(), lambda q, k: k <= q)),
    st.integers(0, N).map(lambda r: (aj.window_mask(r), lambda q, k: abs(q - k) <= r)),
    lists(st.booleans()).map(lambda valid: (aj.padding_mask(valid), lambda q, k: valid[k])),
    lists(st.integers(0, 2)).map(lambda s: (aj.segment_mask(s), lambda q, k: s[q] == s[k] != 0)),
    lists(st.booleans(), N * N).map(lambda a: (a.reshape(N, N), lambda q, k: a[q * N + k])),
)


@given(st.lists(MASKS, min_size=1, max_size=4))
def test_and_allows_what_every_part_allows_in_either_order(parts):
    expected = [[all(rule(q, k) for _, rule in parts) for k in range(N)] for q in range(N)]
    masks = [aj.Mask(), *(mask for mask, _ in parts)]
    for order in (masks, masks[::-1]):
        assert functools.reduce(operator.and_, order).dense(N, N).tolist() == expected


def test_an_offset_picks_later_rows():
    whole = (aj.causal_mask() & aj.window_mask(2)).dense(6, 6)
    assert (whole[4:] == (aj.causal_mask(offset=4) & aj.window_mask(2)).dense(2, 6)).all()
