"""One contestant of `decoding.py`, in its own process. It answers requests on standard input."""

import json
import os
import sys
import time
from collections.abc import Callable

from experiments.benchmarks import common

Translate = Callable[[list[str], int], list[str]]
"""From texts and a beam width."""
MAX_LENGTH = 80
# Sentences × beams. Try a few on your machine, and give the peers their fastest.
BATCH = int(os.environ.get("PEER_BATCH", "128"))


def ours(folder: str, bulk: bool, variant: str = "float32") -> Translate:
    """`variant` is the weights' format, or "shortlist"."""
    import attn_jax as aj
    from attn_jax.cli import compilation_cache, process

    compilation_cache.switch_on()
    if bulk:  # as `attn-jax translate` does for a file
        process.give_each_core_a_device()
    weights = "float32" if variant == "shortlist" else variant
    # "auto" is as Transformers below: bfloat16 on a GPU.
    model = aj.load(folder, dtype="auto", weights=weights)
    if variant == "shortlist":
        model = model.with_shortlist(aj.data.files.text.read_lines(f"{folder}/shortlist"))
    return lambda texts, beam: model.translate(
        texts, beam=beam, max_length=MAX_LENGTH, length_penalty=1
    )


def transformers(folder: str, bulk: bool) -> Translate:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=dtype).to(device).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def translate(texts: list[str], beam: int) -> list[str]:
        order, outputs = sorted(range(len(texts)), key=lambda index: len(texts[index])), {}
        for start in range(0, len(order), BATCH // beam):
            batch = order[start : start + BATCH // beam]
            inputs = tokenizer([texts[i] for i in batch], padding=True, return_tensors="pt").to(
                device
            )
            with torch.inference_mode():
                ids = model.generate(
                    **inputs, num_beams=beam, max_length=MAX_LENGTH + 1, early_stopping=False
                )
            outputs |= dict(
                zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
            )
        return [outputs[index] for index in range(len(texts))]

    return translate


def ctranslate2(folder: str, bulk: bool, precision: str) -> Translate:
    """As its guide advises: for bulk a worker of one thread on each core, else one of all."""
    import ctranslate2
    from tokenizers import Tokenizer

    cores, tokenizer = len(os.sched_getaffinity(0)), Tokenizer.from_file(f"{folder}/tokenizer.json")
    threads = {"inter_threads": cores, "intra_threads": 1} if bulk else {"intra_threads": cores}
    translator = ctranslate2.Translator(f"{folder}/ct2", "auto", compute_type=precision, **threads)

    def translate(texts: list[str], beam: int) -> list[str]:
        sources = [encoding.tokens for encoding in tokenizer.encode_batch(texts)]
        found = translator.translate_batch(
            sources, beam_size=beam, max_batch_size=BATCH // beam, max_decoding_length=MAX_LENGTH
        )
        return tokenizer.decode_batch(
            [list(map(tokenizer.token_to_id, each.hypotheses[0])) for each in found]
        )

    return translate


def main() -> None:
    name, folder, mode = sys.argv[1:]
    name, *variant = name.split("-")
    makers: dict[str, Callable[..., Translate]] = {
        "ours": ours,
        "transformers": transformers,
        "ctranslate2": ctranslate2,
    }
    translate = makers[name](folder, mode == "bulk", *variant)
    for line in sys.stdin:
        (texts, beam), start = json.loads(line), time.perf_counter()
        groups = [texts] if mode == "bulk" else [[text] for text in texts]
        outputs = [output for group in groups for output in translate(group, beam)]
        answer = {"outputs": outputs, "seconds": time.perf_counter() - start}
        print(json.dumps(answer | {"peak_megabytes": common.peak_megabytes()}), flush=True)


if __name__ == "__main__":
    main()
