"""What we write is never easier to read than the user made it."""

import os
import stat

import pytest

from attn_jax.storage import cache_folder, replacing

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs the modes of POSIX")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_private(tmp_path, mode):
    (path := tmp_path / "out.txt").touch()
    path.chmod(mode)
    with replacing(path) as draft:
        draft.write_text("new")
        assert mode_of(draft) == 0o600
    assert (path.read_text(), mode_of(path)) == ("new", mode)


@pytest.mark.parametrize("exists", [False, True])
def test_nobody_else_may_enter_the_cache(tmp_path, monkeypatch, exists):
    monkeypatch.setenv("ATTN_JAX_CACHE", str(tmp_path))
    if exists:
        (tmp_path / "rows").mkdir()
        (tmp_path / "rows").chmod(0o755)
    assert mode_of(cache_folder("rows")) == 0o700
