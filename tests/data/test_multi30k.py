import functools
import hashlib
import http.server
import threading

import pytest

import attn_jax as aj
from attn_jax.data.corpora import multi30k
from tests.helpers import shared

SUMS = {"train.en.gz": hashlib.sha256(b"right").hexdigest()}


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_downloads_once_and_replaces_a_damaged_copy(tmp_path, url):
    (tmp_path / "train.en.gz").write_bytes(b"right")
    (multi30k.fetch(url, SUMS) / "train.en.gz").write_bytes(b"damaged")
    multi30k.fetch(url, SUMS)
    (tmp_path / "train.en.gz").unlink()
    assert (multi30k.fetch(url, SUMS) / "train.en.gz").read_bytes() == b"right"


@pytest.mark.parametrize(("served", "why"), [("train.en.gz", "SHA-256"), ("other", "404")])
def test_a_failure_says_which_files_to_put_where(tmp_path, url, served, why):
    (tmp_path / served).write_bytes(b"wrong")
    with pytest.raises(aj.UserError, match=f"{why}.*Put train.en.gz from .* into .*multi30k"):
        multi30k.fetch(url, SUMS)
    assert not list((tmp_path / "cache" / "multi30k").iterdir())


def test_the_sums_are_those_of_the_real_files():
    for name, expected in multi30k.SHA256.items():
        assert hashlib.sha256((shared("multi30k") / name).read_bytes()).hexdigest() == expected
