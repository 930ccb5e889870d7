"""Times translation, text in and text out, against CTranslate2 and Transformers.

    python -m experiments.benchmarks.decoding google-t5/t5-small FILE --prefix "translate English to German: "

MODEL is anything that `aj.load` opens and that can be exported for Transformers. Each contestant
has its own process, and they take turns.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import sacrebleu
from tokenizers import Tokenizer

import attn_jax as aj
from attn_jax.data.files.text import read_lines
from attn_jax.models import named_weights
from experiments.benchmarks import common

PEERS = ["ctranslate2-float32", "ctranslate2-int8", "transformers"]


def ask(process: subprocess.Popen, texts: list[str], beam: int) -> dict:
    print(json.dumps([texts, beam]), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def export(name: str, folder: str, libraries: set[str]) -> tuple[int, int]:
    """Gives all the same weights. Returns the FLOPs of a source token and of an output token."""
    model = aj.load(name)
    model.save(folder, format="huggingface")
    if "ctranslate2" in libraries:
        from experiments.to_ctranslate2 import convert

        convert(folder, f"{folder}/ct2")
    sizes = {name: weight.size for name, weight in named_weights(model.model).items()}
    once = ("cross_attention.key.kernel", "cross_attention.value.kernel")
    source = sum(
        size
        for name, size in sizes.items()
        if name.startswith("encoder.layers") or name.endswith(once)
    )
    layers = sum(size for name, size in sizes.items() if ".layers." in name)
    return 2 * source, 2 * (layers - source + sizes["embedding.table"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--prefix", default="")
    parser.add_argument("--reference", help="FILE's translations, to give each contestant's BLEU")
    parser.add_argument("--shortlist", help="target-language text: adds us with it as a contestant")
    parser.add_argument("--weights", nargs="+", default=[], choices=("bfloat16", "int8"))
    parser.add_argument("--sentences", type=int, default=512)
    parser.add_argument("--mode", choices=("bulk", "single"), default="bulk")
    parser.add_argument("--beams", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    arguments, results = parser.parse_args(), {}
    texts = [arguments.prefix + line for line in read_lines(arguments.file)][: arguments.sentences]

    libraries = {peer.partition("-")[0] for peer in arguments.peers}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        costs, processes, limit = (
            export(arguments.model, folder, libraries),
            {},
            common.matmul_rate(),
        )
        tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        own = ["ours", *(f"ours-{format}" for format in arguments.weights)]
        if arguments.shortlist:
            own.append("ours-shortlist")
            shutil.copy(arguments.shortlist, f"{folder}/shortlist")
        for name in (*own, *arguments.peers):
            command, start = (
                [
                    sys.executable,
                    "-m",
                    "experiments.benchmarks.decoders",
                    name,
                    folder,
                    arguments.mode,
                ],
                time.perf_counter(),
            )
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[name] = stack.enter_context(
                subprocess.Popen(command, env=common.ENVIRONMENT, **pipes)
            )
            ask(processes[name], texts[:1], 1)
            results[f"{name}, seconds to a first result"] = round(time.perf_counter() - start, 1)
        for beam in arguments.beams:
            for name in own:
                first = ask(processes[name], texts, beam)["seconds"]
                results[f"{name}, beam {beam}, seconds with compiling"] = round(first, 1)
            rounds = [
                {name: ask(p, texts, beam) for name, p in processes.items()}
                for _ in range(arguments.rounds)
            ]
            seconds, ours = (
                {name: [r[name]["seconds"] for r in rounds] for name in processes},
                rounds[-1]["ours"],
            )
            for name, answer in rounds[-1].items():
                same = sum(a == b for a, b in zip(answer["outputs"], ours["outputs"], strict=True))
                results[f"{name}, beam {beam}"] = {
                    "sentences_per_second": common.spread(
                        [len(texts) / each for each in seconds[name]]
                    ),
                    **{f"{it}_over_it": common.ratios(seconds[name], seconds[it]) for it in own},
                    "same_text": round(same / len(texts), 3),
                    "peak_megabytes": answer["peak_megabytes"],
                }
                if arguments.reference:
                    references = list(read_lines(arguments.reference))[: len(texts)]
                    bleu = sacrebleu.corpus_bleu(answer["outputs"], [references]).score
                    results[f"{name}, beam {beam}"]["bleu"] = round(bleu, 2)
            read, written = (
                sum(map(len, tokenizer.encode_batch(side))) for side in (texts, ours["outputs"])
            )
            flops = read * costs[0] + beam * written * costs[1]
            results[f"ours, beam {beam}"]["matmul_share"] = round(
                flops / statistics.median(seconds["ours"]) / limit, 2
            )
    common.report(results | {"matmul_gflops": round(limit / 1e9)}, *sorted(libraries), "torch")


if __name__ == "__main__":
    main()
