"""Fine-tuning for named entities, against Transformers: the F1, and the seconds from start to score.

    python experiments/benchmarks/tagging.py FOLDER [ROUNDS]

FOLDER has WNUT-17's `train.conll` and `dev.conll`. Each side is a new process with empty caches, so
imports, loading, tokenising, compiling, scoring and saving all count. Needs seqeval.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common

MODEL, EPOCHS, RATE, SENTENCES, WARMUP = "sentence-transformers/all-MiniLM-L6-v2", 3, 2e-4, 16, 24
# As many tokens as 16 sentences have on average, so that both sides take about as many steps.
OURS = ("data.row_length=64", "data.too_long=cut", "train.batch_tokens=512", "train.log_every=100")


def ours(folder: str, out: str, seed: int) -> float:
    settings = [f"init={MODEL}", "task.kind=tagging", f"data.path={folder}", "data.test=dev", *OURS]
    settings += [f"train.epochs={EPOCHS}", f"optimizer.learning_rate={RATE}", f"train.seed={seed}"]
    settings += ["train.validate_every=0", "train.checkpoint_every=10000"]
    settings += [f"optimizer.warmup_steps={WARMUP}"]
    settings += ["model.attention_dropout=0.1"]  # as the model's config has it for Transformers
    command = [
        sys.executable,
        "-m",
        "attn_jax",
        "train",
        "fine-tune",
        "--out",
        f"{out}/run",
        *settings,
    ]
    subprocess.run(
        command, env=common.ENVIRONMENT | {"ATTN_JAX_CACHE": out}, check=True, stdout=sys.stderr
    )
    return json.loads(Path(out, "run", "test.json").read_text())["f1"]


def transformers(folder: str, out: str, seed: int) -> float:
    command = [sys.executable, __file__, "--peer", folder, out, str(seed)]
    return float(subprocess.check_output(command, env=common.ENVIRONMENT))


def peer(folder: str, out: str, seed: int) -> float:
    """What `Trainer` does with `group_by_length` and fused AdamW, without its own overheads."""
    import torch
    import transformers as hf
    from seqeval.metrics import f1_score
    from transformers.trainer_pt_utils import get_length_grouped_indices

    torch.manual_seed(seed)
    train, dev = (
        [
            [line.split("\t") for line in part.split("\n")]
            for part in re.split(r"\n\s*\n", text.strip())
        ]
        for text in (Path(folder, f"{split}.conll").read_text() for split in ("train", "dev"))
    )
    labels = sorted({tag for sentence in train for _, tag in sentence})
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    model = hf.AutoModelForTokenClassification.from_pretrained(MODEL, num_labels=len(labels))
    collate = hf.DataCollatorForTokenClassification(tokenizer)

    def example(sentence: list[list[str]]) -> dict:
        encoded = tokenizer([word for word, _ in sentence], is_split_into_words=True)
        words = encoded.word_ids()
        firsts = [
            None if word == before else word
            for before, word in zip([None, *words], words, strict=False)
        ]
        return dict(
            encoded, labels=[-100 if w is None else labels.index(sentence[w][1]) for w in firsts]
        )

    examples = list(map(example, train))
    lengths = [len(each["input_ids"]) for each in examples]
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == matrix],
            "weight_decay": 0.01 * matrix,
        }
        for matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, RATE, eps=1e-6, fused=True)
    schedule = hf.get_linear_schedule_with_warmup(
        optimizer, WARMUP, EPOCHS * -(-len(train) // SENTENCES)
    )
    model.train()
    for _ in range(EPOCHS):
        order = get_length_grouped_indices(lengths, SENTENCES)
        for start in range(0, len(order), SENTENCES):
            model(
                **collate([examples[i] for i in order[start : start + SENTENCES]])
            ).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.eval().save_pretrained(out)

    truth, guesses, scored = [], [], sorted(map(example, dev), key=lambda each: len(each["labels"]))
    with torch.inference_mode():
        for start in range(0, len(scored), 32):
            batch = collate(scored[start : start + 32])
            for wanted, found in zip(
                batch["labels"], model(**batch).logits.argmax(-1), strict=True
            ):
                truth.append([labels[label] for label in wanted[wanted >= 0]])
                guesses.append([labels[label] for label in found[wanted >= 0]])
    return f1_score(truth, guesses)


def measure(side: str, folder: str, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        f1 = {"ours": ours, "transformers": transformers}[side](folder, out, seed)
        return {"f1": 100 * f1, "seconds": time.perf_counter() - start}


def main(folder: str, rounds: str = "3") -> None:
    runs = [
        {side: measure(side, folder, seed) for side in ("ours", "transformers")}
        for seed in range(int(rounds))
    ]
    mine, theirs = ([run[side]["seconds"] for run in runs] for side in ("ours", "transformers"))
    common.report(
        {"runs": runs, "share of its time": common.ratios(mine, theirs)}, "torch", "transformers"
    )


if __name__ == "__main__":
    if sys.argv[1] == "--peer":
        print(peer(sys.argv[2], sys.argv[3], int(sys.argv[4])))
    else:
        main(*sys.argv[1:])
