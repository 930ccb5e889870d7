"""The paper's data, from small archives of the real layout, which a loopback server hands out."""

import functools
import gzip
import http.server
import io
import tarfile
import threading
import types

import pytest

from tests.helpers import ROOT, TINY, finish, generated, log_of, start

# TFDS's own table of corpora stays, with our server for their hosts. It sorts on disk past 1 GB, as
# it does for the real WMT14: here it always does.
REDIRECTING = """
import sys
from tensorflow_datasets.core import shuffle
from tensorflow_datasets.translate import wmt
shuffle.MAX_MEM_BUFFER_SIZE, shuffle.BUCKETS_NUMBER = 100, 3
for corpus in wmt.DATASET_MAP.values():
    corpus._urls = [f"{url}/" + each.partition("://")[2] for each in corpus._urls]
"""
PAIRS = generated("train", 120)


def plain(stem, language, pairs):
    sides = {"en": [en for en, _ in pairs], language: [other for _, other in pairs]}
    return {
        f"{stem}.{side}": "".join(f"{line}\n" for line in sides[side]).encode() for side in sides
    }


def sgml(lines):
    segments = "".join(f'<seg id="{n}">{line}</seg>\n' for n, line in enumerate(lines, 1))
    return f'<srcset setid="newstest2014">\n<doc docid="1">\n{segments}</doc>\n</srcset>\n'.encode()


def archives(language):
    pair, test = f"{language}-en", generated("test", 5)
    giga = plain("giga-fren.release2.fixed", language, PAIRS[100:])
    return {
        "www.statmt.org/wmt13/training-parallel-europarl-v7.tgz": plain(
            f"training/europarl-v7.{pair}", language, PAIRS[:30]
        ),
        "www.statmt.org/wmt13/training-parallel-commoncrawl.tgz": plain(
            f"commoncrawl.{pair}", language, PAIRS[30:60]
        ),
        "www.statmt.org/wmt14/training-parallel-nc-v9.tgz": plain(
            f"training/news-commentary-v9.{pair}", language, PAIRS[60:90]
        ),
        "www.statmt.org/wmt13/training-parallel-un.tgz": plain(
            f"un/undoc.2000.{pair}", language, PAIRS[90:100]
        ),
        "www.statmt.org/wmt10/training-giga-fren.tar": {
            f"{name}.gz": gzip.compress(content) for name, content in giga.items()
        },
        "data.statmt.org/wmt19/translation-task/dev.tgz": {
            **plain("dev/newstest2013", language, generated("val", 7)),
            f"dev/newstest2014-{language}en-src.{language}.sgm": sgml(other for _, other in test),
            f"dev/newstest2014-{language}en-ref.en.sgm": sgml(en for en, _ in test),
        },
    }


@pytest.fixture
def statmt(tmp_path):
    for name, files in archives("de").items():
        (path := tmp_path / "served" / name).parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(path, "w:gz" if name.endswith("tgz") else "w") as archive:
            for member, content in (files | archives("fr")[name]).items():
                (entry := tarfile.TarInfo(member)).size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()

        def run(command, language, *arguments, host="a", before="", status=0, **variables):
            config = ROOT / "experiments" / f"wmt14-en-{language}-base.toml"
            variables = {
                "TFDS_DATA_DIR": str(tmp_path / "tfds"),
                "no_proxy": "127.0.0.1",
            } | variables
            variables["ATTN_JAX_CACHE"] = str(tmp_path / host)
            before = f"url = 'http://127.0.0.1:{server.server_port}'\n{REDIRECTING}\n{before}"
            process = start(command, config, *arguments, environment=variables, before=before)
            return finish(process, status)

        yield types.SimpleNamespace(run=run, requests=requests)
        server.shutdown()


@pytest.mark.long
def test_wmt14_is_prepared_into_a_bucket_and_trained_on_by_another_host(statmt, store, tmp_path):
    bucket = store.environment() | {"TFDS_DATA_DIR": "gs://bucket/tfds"}
    assert "90 pairs" in statmt.run("prepare", "de", **bucket)[1]
    assert "tfds/wmt14_translate/de-en/1.0.0/dataset_info.json" in store.objects
    statmt.requests.clear()
    small = [key for key in TINY if not key.startswith(("data.test", "train.validate"))]
    small += ["train.steps=2", "decode.extra_length=0", "--out", tmp_path / "run"]
    out, _ = statmt.run("train", "de", *small, host="b", **bucket)
    assert not statmt.requests
    assert "val_bleu" in log_of(tmp_path / "run")[-1]
    assert all(en in out for en, _ in generated("test", 5))


@pytest.mark.long
def test_french_has_two_more_corpora_and_its_messages_go_to_standard_error(statmt):
    out, errors = statmt.run("prepare", "fr")
    assert "120 pairs" in errors
    assert out == ""


@pytest.mark.parametrize(
    ("overrides", "before", "message"),
    [
        ([], "sys.modules['array_record'] = None", "Nothing was downloaded"),
        (
            ["data.tfds=wmt14_translate/cs-en", "data.target=cs"],
            "",
            "do not download by themselves",
        ),
    ],
    ids=["a missing library", "a corpus that is fetched by hand"],
)
def test_what_must_fail_does_so_before_any_download(statmt, overrides, before, message):
    assert message in statmt.run("prepare", "de", *overrides, before=before, status=2)[1]
    assert not statmt.requests


@pytest.mark.long
def test_a_bucket_that_cannot_be_written_fails_before_any_download(statmt, store):
    statmt.run("prepare", "de", status=2, **store.environment(), TFDS_DATA_DIR="gs://absent/tfds")
    assert not statmt.requests
