"""Where a model's files come from, and the forms that its weights and its tokenizer come in."""

import hashlib
import http.server
import json
import shutil
import socket
import threading
import types

import jax
import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
from flax import serialization, traverse_util

import attn_jax as aj
from attn_jax.pretrained import sources, vocabularies
from tests.helpers import tiny, transformers, write_lines
from tests.pretrained.oracle import assert_same_logits
from tests.pretrained.test_families import CORPUS, TEXTS, saved


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `tmp_path / "model"` on loopback, as the Hub would. A file in `down` is refused."""
    down, asked, commits = set(), [], {"main": "0" * 40, "0" * 40: "model"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            *_, revision, file = self.path.split("/")
            commit = commits["main"] if revision == "main" else revision
            path = tmp_path / commits[commit] / file
            content = path.read_bytes() if path.exists() else b""
            self.send_response(400 if path.name in down else 200 if path.exists() else 404)
            headers = {
                "X-Repo-Commit": commit,
                "ETag": hashlib.sha1(content).hexdigest(),
                "Content-Length": len(content),
            }
            for name, value in (
                headers | ({} if content else {"X-Error-Code": "EntryNotFound"})
            ).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD, log_message = do_GET, lambda *arguments: None

    def point_at(port):
        template = f"http://127.0.0.1:{port}" + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)

    def unplug():
        with socket.create_server(("127.0.0.1", 0)) as closed:
            point_at(closed.getsockname()[1])

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        point_at(server.server_port)
        yield types.SimpleNamespace(down=down, unplug=unplug, asked=asked, commits=commits)
        server.shutdown()


@pytest.mark.filterwarnings("ignore:Transformers' length")
def test_a_hub_that_cannot_be_reached_is_not_a_missing_file(hub, translator, tmp_path):
    down, unplug = hub.down, hub.unplug
    translator.save(tmp_path / "model", format="huggingface")
    down.add("model.safetensors")
    with pytest.raises(aj.UserError, match=r"cannot be reached for its model\.safetensors"):
        aj.load("owner/model")
    down.clear()
    down.add("generation_config.json")
    with pytest.raises(aj.UserError, match=r"cannot be reached for its generation_config\.json"):
        aj.load("owner/model")
    down.clear()
    online = aj.load("owner/model")
    assert online.config.model.dtype == "float32"
    unplug()
    assert aj.load("owner/model").config == online.config
    with pytest.raises(aj.UserError, match=r"cannot be reached for its config\.json"):
        aj.load("owner/other")


@pytest.mark.parametrize(
    "name",
    ["runs/secret", "Checkpoints/secret", "here/secret", "secret", "bert-base-secret", "./a/b"],
)
def test_a_folder_that_is_not_there_is_not_asked_of_the_hub(hub, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(aj.UserError, match="no such folder"):
        aj.load(name)
    assert not hub.asked


@pytest.mark.parametrize(
    "name",
    [
        "distilgpt2",
        "t5-small@main",
        "distilbert-base-uncased-finetuned-sst-2-english",
        "xlm-roberta-base",
        "a/b@refs/pr/1",
    ],
)
def test_names_of_the_hub(name):
    assert isinstance(sources.open_source(name), sources.Hub)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Transformers' length")
def test_adapters_open_after_their_base_on_the_hub_is_updated(hub, tiny_run, tmp_path):
    aj.load(tiny_run).save(tmp_path / "model", format="huggingface")
    run = aj.train(
        tiny("init=owner/model", "lora.rank=2", "train.steps=1", "train.validate_every=0"),
        tmp_path / "run",
    )
    before = aj.models.named_weights(aj.load(run).model)
    weights = shutil.copytree(tmp_path / "model", tmp_path / "updated") / "model.safetensors"
    safetensors.numpy.save_file(
        {k: v + 1 for k, v in safetensors.numpy.load_file(weights).items()}, weights
    )
    hub.commits |= {"main": "1" * 40, "1" * 40: "updated"}
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_equal(
        jax.device_get(aj.models.named_weights((model := aj.load(run)).model)),
        jax.device_get(before),
    )
    assert not (tmp_path / "run" / "base.safetensors").exists()
    model.save(tmp_path / "peft", format="peft")
    about = json.loads((tmp_path / "peft" / "adapter_config.json").read_text())
    assert (about["base_model_name_or_path"], about["revision"]) == ("owner/model", "0" * 40)


def test_marian_is_read_from_flax_weights(tmp_path):
    """The tree of Transformers 4's FlaxMarianMTModel: no sinusoids, and the embedding once."""
    peer, tokenizer = saved(tmp_path, "marian-translation")
    tree = {}
    for name, tensor in safetensors.numpy.load_file(tmp_path / "model.safetensors").items():
        layer = name.removesuffix(".weight")
        if name == layer:
            tree[name] = tensor
        elif "embed_positions" not in name:
            leaf = "embedding" if "shared" in name else "scale" if "norm" in name else "kernel"
            tree[f"{layer}.{leaf}"] = tensor.T if leaf == "kernel" else tensor
    content = serialization.msgpack_serialize(traverse_util.unflatten_dict(tree, sep="."))
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "flax_model.msgpack").write_bytes(content)
    assert_same_logits(aj.load(tmp_path), peer, tokenizer, TEXTS, 1e-4)
    (tmp_path / "flax_model.msgpack").write_bytes(content[:999])
    with pytest.raises(aj.UserError, match=r"flax_model\.msgpack is damaged"):
        aj.load(tmp_path)


WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog", "Dog", "cafe", "##s"]
TEXT = "a Dog café beagle Beagles [E1] dogs"


def assert_tokenises_alike(folder, text, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = vocabularies.read_tokenizer(sources.Source(str(folder)), settings, 1000)
    (ids,) = ours.encode_prompts([text])
    assert (
        ours.encoder_frame.around(ids)
        == transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    )
    return ids


@pytest.mark.parametrize("lower", [True, False])
def test_added_tokens_beside_a_vocab_txt(tmp_path, lower):
    write_lines(tmp_path / "vocab.txt", WORDS)
    (tmp_path / "added_tokens.json").write_text('{"[E1]": 11, "beagle": 10}')
    settings = {"do_lower_case": lower, "additional_special_tokens": ["[E1]"]}
    ids = assert_tokenises_alike(tmp_path, TEXT, tokenizer_class="BertTokenizer", **settings)
    assert {10, 11} <= set(ids)
    smaller = vocabularies.read_tokenizer(sources.Source(str(tmp_path)), {}, 11)
    assert max(smaller.encode_prompts([TEXT])[0]) == 10  # the model has no embedding for [E1]


@pytest.mark.parametrize(
    "settings",
    [
        {"do_lower_case": False},
        {"strip_accents": False},
        {"added_tokens_decoder": {"10": {"content": "beagle", "special": False}}},
        {"do_lower_case": False, "tokenizer_class": "PreTrainedTokenizerFast"},
    ],
    ids=str,
)
def test_settings_beside_a_tokenizer_json(tmp_path, settings):
    transformers.BertTokenizer({word: n for n, word in enumerate(WORDS)}).save_pretrained(tmp_path)
    assert_tokenises_alike(tmp_path, TEXT, **{"tokenizer_class": "BertTokenizer"} | settings)


@pytest.mark.parametrize("space", [True, False])
def test_a_vocab_json_with_merges(tmp_path, space):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *"adogĠ", "do", "dog", "Ġdog", "<mask>"]
    (tmp_path / "vocab.json").write_text(json.dumps({piece: n for n, piece in enumerate(pieces)}))
    write_lines(tmp_path / "merges.txt", ["#version: 0.2", "d o", "do g", "Ġ dog"])
    settings = {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": space}
    assert assert_tokenises_alike(tmp_path, "dog a dog", **settings)[0] == 10 + space


def test_a_t5_with_only_a_spiece_model_has_its_sentinels(tmp_path):
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=tmp_path / "spiece",
        vocab_size=80,
        minloglevel=2,
        **ids,
    )
    found = assert_tokenises_alike(
        tmp_path, "The <extra_id_0> sings.", tokenizer_class="T5Tokenizer"
    )
    assert np.max(found) == 80 + 99
