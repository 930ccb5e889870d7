import pytest

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data.examples import LABELLED, LINES, PAIRS
from attn_jax.data.examples.pairs import file_pairs
from attn_jax.data.files.text import read_lines
from tests.helpers import write_lines

SEGMENT = '<seg id="1">A dog, a "cat".</seg>'
SGML = ['<srcset setid="news" srclang="any">', '<DOC docid="a">', "<p>", SEGMENT]
DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>'


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (SGML, "WMT's XML or SGML.*--echo src"),
        (["", SEGMENT], "WMT's"),
        ([DECLARATION, '<dataset id="news">', '  <doc id="a"><src lang="en">', SEGMENT], "WMT's"),
        ([f'{DECLARATION}<tmx version="1.4"><body>'], "translation memory"),
        ([DECLARATION, "<reviews>"], "is XML"),
        (["<!DOCTYPE html>", "<html>"], "web page"),
    ],
)
def test_markup_is_named_by_every_reader(tmp_path, lines, message):
    path = write_lines(tmp_path / "test", lines)
    for reader in (PAIRS.open, LABELLED.open, LINES.open):
        with pytest.raises(aj.UserError, match=message):
            list(reader(DataConfig(path=path), "train"))
    with pytest.raises(aj.UserError, match=message):
        list(file_pairs(write_lines(tmp_path / "plain", ["a"] * len(lines)), path))
    assert list(read_lines(path)) == lines  # for those who parse it themselves


@pytest.mark.parametrize(
    "first",
    [
        "<3 is a heart",
        "<b>Stop</b> here.",
        "<2de> A dog.",
        "<unk> runs &apos;s &quot; &amp;",
        "<seg> marks a segment.",
        "<?xml version=1.0?> opens a file.",
        '<doc id="12" title="Dogs">',
    ],
)
def test_angle_brackets_and_entities_stay_text(tmp_path, first):
    path = write_lines(tmp_path / "a", [first, "A dog.", SEGMENT])
    assert [source for source, _ in file_pairs(path, path)] == [first, "A dog.", SEGMENT]


@pytest.mark.long
def test_the_commands_refuse_a_test_set(command, tiny_run, tmp_path):
    path = write_lines(tmp_path / "test.sgm", SGML)
    for arguments in (
        ["translate", tiny_run],
        ["translate", tiny_run, "--input", path],
        ["evaluate", tiny_run, "--source", path, "--reference", path],
    ):
        assert "--echo src" in command(*arguments, stdin=path.read_bytes(), status=2)[1]
