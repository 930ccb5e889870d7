"""Bulk embedding in float32, against sentence-transformers; and the command's memory as its input grows.

    python experiments/benchmarks/embedding.py speed FILE
    python experiments/benchmarks/embedding.py memory FILE

FILE has a sentence a line, of which the first 10,000 are taken. For speed, each side is a process
that embeds 500 of them to warm up, and then all in each round while the others wait.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import common

from attn_jax.data.files.text import read_lines

MODEL, SENTENCES, ROUNDS = "sentence-transformers/all-MiniLM-L6-v2", 10_000, 2
SIDES = ("command", "library", "peer-32", "peer-128")
_MEASURED = """
import sys, common
from attn_jax.cli import main
main(sys.argv[1:])
print(common.peak_megabytes())
"""


def sentences(path: str) -> list[str]:
    return list(itertools.islice(read_lines(path), SENTENCES))


def embedder(side: str) -> Callable[[list[str]], object]:
    if side.startswith("peer"):
        from sentence_transformers import SentenceTransformer

        peer = SentenceTransformer(MODEL)
        return lambda texts: peer.encode(texts, batch_size=int(side.partition("-")[2]))
    import attn_jax as aj
    from attn_jax.cli.process import give_each_core_a_device

    if side == "command":
        give_each_core_a_device()
    model = aj.load(MODEL)
    return lambda texts: model.embed(texts, pooling="model")


def serve(side: str, path: str) -> None:
    embed, texts = embedder(side), sentences(path)
    for word in sys.stdin:
        start = time.perf_counter()
        embed(texts[:500] if word == "warm\n" else texts)
        print(len(texts) / (time.perf_counter() - start), flush=True)


def speed(path: str, *sides: str) -> None:
    pipes = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
        "env": common.ENVIRONMENT,
    }
    servers = {
        side: subprocess.Popen([sys.executable, __file__, "serve", side, path], **pipes)
        for side in sides or SIDES
    }
    rates = {side: [] for side in servers}
    for word, (side, server) in itertools.product(["warm", *["go"] * ROUNDS], servers.items()):
        print(word, file=server.stdin, flush=True)
        rates[side] += [float(server.stdout.readline())][: word == "go"]
    for server in servers.values():
        server.communicate()
    peer = max((rates[side] for side in rates if side.startswith("peer")), key=sum)
    results = {f"{side}: sentences a second": common.spread(each) for side, each in rates.items()}
    results |= {
        f"{s}: times the faster peer": common.ratios(rates[s], peer)
        for s in rates
        if not s.startswith("peer")
    }
    common.report(results, "torch", "sentence-transformers")


def memory(path: str) -> None:
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        for copies in (1, 4):
            (text := Path(folder, "in.txt")).write_text(
                "".join(f"{s}\n" for s in sentences(path) * copies), "utf-8"
            )
            command = [
                sys.executable,
                "-c",
                _MEASURED,
                "embed",
                MODEL,
                "--input",
                text,
                "--output",
                f"{folder}/out.npy",
            ]
            environment = common.ENVIRONMENT | {"ATTN_JAX_CACHE": f"{folder}/{copies}"}
            printed = subprocess.check_output(command, env=environment, cwd=Path(__file__).parent)
            peaks[f"megabytes for {copies * SENTENCES:,} lines"] = int(printed)
    common.report(peaks)


if __name__ == "__main__":
    {"speed": speed, "memory": memory, "serve": serve}[sys.argv[1]](*sys.argv[2:])
