import bz2
import gzip
import io
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data.examples import PAIRS
from attn_jax.data.files.text import line_groups, read_lines
from tests.helpers import write_lines

LINES = st.lists(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff")), max_size=6
)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
PACKERS = st.sampled_from([bytes, gzip.compress, bz2.compress, lzma.compress])


@given(LINES, st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), ENCODINGS, PACKERS)
def test_every_spelling_of_a_file_reads_as_the_clean_one(lines, end, final, encoding, pack):
    lines = [*lines, "last"]
    stream = io.BytesIO(pack((end.join(lines) + end * final).encode(encoding)))
    assert [line for group in line_groups(stream, "file") for line in group] == lines


def test_only_a_line_feed_ends_a_line(tmp_path):
    lines = ["a\u2028b\x85c\x0cd\x1ce\rf", "g"]
    assert list(read_lines(write_lines(tmp_path / "a", lines))) == lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"ok\n" * 100_000 + "Tür\n".encode("latin-1"),
            "line 100001, is not valid utf-8.*--encoding",
        ),
        ("ok\n".encode("utf-16-le"), "line 1.*UTF-16"),
        (b"ok\nT\xc3", "line 2, is not valid utf-8"),
        (gzip.compress(b"ok\n" * 100)[:-9], "damaged"),
    ],
    ids=["latin-1", "utf-16", "half a letter", "cut"],
)
def test_bad_bytes_are_located(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(aj.UserError, match=f"bad.*{message}"):
        list(read_lines(tmp_path / "bad"))


def test_a_named_encoding_is_used(tmp_path):
    (tmp_path / "a").write_bytes("Tür".encode("latin-1"))
    assert list(read_lines(tmp_path / "a", encoding="latin-1")) == ["Tür"]
    for encoding in ("ansi-ish", "hex", "utf-16"):
        with pytest.raises(aj.UserError, match="encoding"):
            list(read_lines(tmp_path / "a", encoding=encoding))


def test_sides_of_unequal_length_are_refused_with_both_counts(tmp_path):
    write_lines(tmp_path / "train.en", ["a"] * 1200)
    write_lines(tmp_path / "train.de", ["b"] * 999)
    with pytest.raises(aj.UserError, match=r"1,200 lines.*999"):
        list(PAIRS.open(DataConfig(path=tmp_path), "train"))


def test_other_file_names(tmp_path):
    write_lines(tmp_path / "dev.en", ["a"]), write_lines(tmp_path / "dev.de", ["b", ""])
    write_lines(tmp_path / "en-x.txt", ["c"]), write_lines(tmp_path / "de-x.txt", ["d"])
    assert list(PAIRS.open(DataConfig(path=tmp_path), "val")) == [("a", "b")]
    assert list(PAIRS.open(DataConfig(path=tmp_path), "{lang}-x.txt")) == [("c", "d")]
