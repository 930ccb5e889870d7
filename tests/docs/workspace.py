"""What the docs' examples find in their working folder: small data, and small models under real names."""

import gzip
import json
import re
import shutil

import attn_jax as aj
from tests.helpers import ROOT, generated, tiny, write_lines

SMALL_MODEL = ("model.d_model=16", "model.d_ff=32", "model.heads=2")
_LANGUAGES = {"en": 0, "de": 1, "fr": 1, "eng_Latn": 0, "swh_Latn": 1}
_BERT = ("bert-tiny", "model.encoder_layers=1")
_T5 = ("t5-tiny", "data.path=articles.txt", "model.encoder_layers=1", "model.decoder_layers=1")
_NLLB = "data.pairs=de-swh_Latn,eng_Latn-swh_Latn,swh_Latn-eng_Latn"
STAND_INS = {
    "google-t5/t5-small": _T5,
    "facebook/bart-base": (
        "demo",
        "task.kind=denoising",
        "data.path=articles.txt",
        "data.test=none",
    ),
    "openai-community/gpt2": ("gpt-tiny", "data.path=articles.txt", "model.decoder_layers=1"),
    "google-bert/bert-base-uncased": (*_BERT, "data.path=articles.txt"),
    "google-bert/bert-base-cased": (*_BERT, "data.path=articles.txt"),
    "distilbert/distilbert-base-uncased": (*_BERT, "data.path=articles.txt"),
    "dslim/bert-base-NER": (*_BERT, "task.kind=tagging", "data.path=wnut17"),
    "distilbert/distilbert-base-cased-distilled-squad": (
        *(*_BERT, "task.kind=answering", "data.path=squad", "data.row_length=384"),
    ),
    "cross-encoder/ms-marco-MiniLM-L6-v2": (*_BERT, "task.kind=regression", "data.path=scores"),
    "sentence-transformers/all-MiniLM-L6-v2": (*_BERT, "task.kind=contrastive", "data.path=pairs"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        "gpt-tiny",
        "data.path=chats.jsonl",
        "model.decoder_layers=1",
    ),
    "facebook/bart-large-mnli": (*_BERT, "task.kind=classification", "data.path=nli.tsv"),
    "nllb-600m": ("demo", "data.path=corpus", "data.test=none", _NLLB),
}


def write_data(folder):
    """Every file that an example names."""
    for split, count in (("train", 200), ("val", 4), ("test_2016_flickr", 4)):
        pairs = generated(split.partition("_")[0], count)
        for language, side in _LANGUAGES.items():
            write_lines(folder / "corpus" / f"{split}.{language}", [pair[side] for pair in pairs])
        if split != "test_2016_flickr":
            _write_jobs(folder, split.replace("val", "dev"), pairs)
    english, german = zip(*generated("val", 4), strict=True)
    for name in ("val.en", "news.en", "tweets.txt", "sentences.txt", "abstracts.txt"):
        write_lines(folder / name, english)
    for name in ("val.de", "news.de"):
        write_lines(folder / name, german)
    documents = [" ".join(pair) for pair in generated("train", 300)]
    for name in ("articles.txt", "other-articles.txt", "laws/all.txt"):
        write_lines(folder / name, (line for text in documents for line in (text, text, "")))
    (folder / "c4").mkdir()
    records = "\n".join(json.dumps({"text": text}) for text in documents)
    (folder / "c4" / "0.json.gz").write_bytes(gzip.compress(records.encode()))
    write_lines(folder / "stars/train.jsonl", ['["A fine film.", 4.5]', '["A dull film.", 1.5]'])
    pairs = generated("train", 260)[200:]
    write_lines(folder / "mine.tsv", map("\t".join, pairs))
    chats = (
        [{"role": "user", "content": en}, {"role": "assistant", "content": de}] for en, de in pairs
    )
    write_lines(folder / "chats.jsonl", (json.dumps({"messages": each}) for each in chats))
    judged = (f"{en}\t{de}\t{('entailment', 'contradiction')[len(en) % 2]}" for en, de in pairs)
    write_lines(folder / "nli.tsv", ["premise\thypothesis\tlabel", *judged])
    shutil.copytree(ROOT / "experiments", folder / "experiments")
    for name in ("table3-multi30k", "gpt-modern", "recall"):  # their commands get no overrides
        study = folder / f"experiments/{name}.toml"
        study.write_text(re.sub(r"\bsteps = \d+", "steps = 2", study.read_text()))


def _write_jobs(folder, split, pairs):
    def table(name, header, rows):
        write_lines(folder / name / f"{split}.tsv", map("\t".join, [header, *rows]))

    def records(name, rows):
        write_lines(folder / name, map(json.dumps, rows))

    long = ["long" if len(en) > 30 else "short" for en, _ in pairs]
    table("sst2", ("text", "label"), zip((en for en, _ in pairs), long, strict=True))
    table(
        "topics",
        ("text", "labels"),
        [(p[0], f"{n},news") for p, n in zip(pairs, long, strict=True)],
    )
    table("scores", ("text1", "text2", "score"), [(*p, str(len(p[0]) / 37)) for p in pairs])
    table("pairs", ("query", "document"), pairs)
    records(f"scitldr/{split}.jsonl", ({"source": [en, en], "target": [de]} for en, de in pairs))
    sentences = (
        [f"{word}\t{'O' if place else 'B-PER'}" for place, word in enumerate(en.split())] + [""]
        for en, _ in pairs
    )
    write_lines(folder / "wnut17" / f"{split}.conll", (line for each in sentences for line in each))
    paragraphs = [
        {
            "context": en,
            "qas": [
                {
                    "id": str(n),
                    "question": de,
                    "answers": [{"text": en.split()[0], "answer_start": 0}],
                }
            ],
        }
        for n, (en, de) in enumerate(pairs)
    ]
    records(f"squad/{split}-v2.0.json", [{"data": [{"paragraphs": paragraphs}]}])


def write_stand_in(name, folder):
    """A model of one step, in place of a download. The working folder must hold the data."""
    preset, *keys = STAND_INS[name]
    short = ("train.steps=1", "train.validate_every=0", "train.batch_tokens=384")
    sizes = (*SMALL_MODEL, "model.max_length=512", "tokenizer.size=600")
    run = aj.train(aj.load_config(preset, *sizes, *short, *keys), folder.with_suffix(".run"))
    aj.load(run).save(folder, format="attn-jax" if name == "nllb-600m" else "huggingface")


def write_ensemble(folder):
    """The runs that the page on studies leaves behind."""
    for seed in (0, 1):
        aj.train(tiny(f"train.seed={seed}"), folder / "plain" / f"seed-{seed}")
