import bz2
import json
import subprocess
import sys
import time

import pytest

from tests.helpers import TINY, finish, generated, on_cpu_only, start, write_lines

SOURCES = [source for source, _ in generated("val", 11)]


@pytest.mark.long
def test_train_prints_unseen_translations_and_their_score(command, tmp_path):
    out, errors = command(
        "train",
        "demo",
        *TINY[:3],
        "--out",
        tmp_path,
        *TINY[3:],
        "data.test=test",
        "decode.extra_length=0",
    )
    assert "generated corpus" in out
    assert out.count("->") == 5
    assert f"{json.loads((tmp_path / 'test.json').read_text())['chrf']:.2f}" in out
    assert "tokens/s" in errors


def test_evaluate_equals_the_sacrebleu_command_on_translates_output(
    command, trained_run, corpus, tmp_path
):
    source, reference, output = corpus / "val.en", corpus / "val.de", tmp_path / "out.de"
    command("translate", trained_run, "--input", source, "--output", output)
    ours = json.loads(
        command("evaluate", trained_run, "--source", source, "--reference", reference, "--json")[0]
    )
    theirs = [
        sys.executable,
        "-m",
        "sacrebleu",
        reference,
        "-i",
        output,
        "-m",
        "bleu",
        "chrf",
        "-w",
        "6",
    ]
    bleu, chrf = json.loads(subprocess.check_output(theirs))
    assert (ours["bleu"], ours["chrf"]) == pytest.approx((bleu["score"], chrf["score"]), abs=1e-5)
    assert ours["signature"] == bleu["signature"]


def test_line_n_answers_line_n(command, trained_run, translator):
    out, _ = command(
        "translate", trained_run, stdin=f"{SOURCES[0]}\r\n\r\n{SOURCES[1]}".encode("utf-16")
    )
    assert out.split("\n") == [*translator.translate([SOURCES[0], "", SOURCES[1]]), ""]
    out, _ = command(
        "translate", trained_run, "--n-best", 2, stdin=b"A dog sleeps.\nA cat sings.\n"
    )
    assert [row.split("\t")[0] for row in out.splitlines()] == ["1", "1", "2", "2"]


def test_a_typed_line_is_answered_at_once_and_a_closed_pipe_ends_quietly(trained_run, translator):
    process = start("translate", trained_run)
    print(SOURCES[0], file=process.stdin, flush=True)
    assert process.stdout.readline() == translator.translate(SOURCES[:1])[0] + "\n"
    process.stdout.close()
    print(SOURCES[1], file=process.stdin, flush=True)
    assert process.wait(100) == 141
    assert "rror" not in process.stderr.read()


def test_later_groups_keep_their_line_numbers(command, trained_run, translator, monkeypatch):
    monkeypatch.setattr("attn_jax.cli.streams._GROUP", 2)
    lines = SOURCES[:1] * 4
    out, _ = command(
        "translate", trained_run, "--temperature", 1.5, stdin="\n".join([*lines, ""]).encode()
    )
    assert out.splitlines() == translator.translate(lines, temperature=1.5)
    long = b"\n\n\n" + b"dog " * 1100 + b"\n"
    for name in ("translate", "predict"):
        assert "Text 4 has 1,10" in command(name, trained_run, stdin=long, status=2)[1]


@pytest.mark.parametrize("name", ["translate", "predict", "embed"])
def test_a_long_line_late_in_a_file_is_refused_before_any_work(
    command, trained_run, tmp_path, monkeypatch, name
):
    monkeypatch.setattr("attn_jax.cli.streams._GROUP", 2)
    monkeypatch.setattr("attn_jax.inference.predictor.compiled", None)
    source = write_lines(tmp_path / "in", [*SOURCES[:3], "dog " * 100, "", "dog " * 1100])
    out, errors = command(name, trained_run, "--input", source, status=2)
    assert (out, "Text 6 has" in errors) == ("", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate {run} Hello --input {text}", "one or the other"),
        ("fill-mask {run} Hello --input {text}", "one or the other"),
        ("embed {run} Hello --encoding cp1252", "reads neither"),
        ("embed {run} Hello --task typo", "no task 'typo'"),
        ("evaluate {run} --encoding cp1252", "reads neither"),
        ("evaluate {run} --columns a,b", "go with --data"),
        ("evaluate {run} --no-split-sentences", "For other settings"),
        ("evaluate {run} --min-length 0", "For other settings"),
        ("evaluate {run} --source {text}", "--source and --reference"),
    ],
)
def test_a_flag_that_nothing_would_read_is_refused(
    command, trained_run, corpus, arguments, message
):
    words = [word.format(run=trained_run, text=corpus / "val.en") for word in arguments.split()]
    assert message in command(*words, status=2)[1]


def test_no_file_is_lost_or_half_written(command, trained_run, tmp_path):
    source, output = tmp_path / "in", write_lines(tmp_path / "out", ["earlier"])
    source.write_bytes(b"A dog.\n\xff\n")
    assert (
        "line 2"
        in command("translate", trained_run, "--input", source, "--output", output, status=2)[1]
    )
    assert (
        "input too"
        in command("translate", trained_run, "--input", output, "--output", output, status=2)[1]
    )
    assert output.read_text() == "earlier\n"
    assert len(list(tmp_path.iterdir())) == 2


def test_classify_fill_mask_and_evaluate_for_every_task(
    command, multi_task_run, encoder_data, tmp_path
):
    command("export", multi_task_run, "--out", tmp_path / "model")
    model = tmp_path / "model"
    out, _ = command("classify", model, stdin=b"A dog sleeps.\n\nA dog sleeps while a cat sings.\n")
    assert [line.split("\t")[0] for line in out.splitlines()] == ["simple", "", "complex"]
    guesses = json.loads(
        command("fill-mask", model, "The [MASK] sleeps.", "--top-k", 3, "--json")[0]
    )
    assert guesses == sorted(guesses, key=lambda guess: -guess["probability"])
    assert len(guesses) == 3
    for task, file, name in (
        ("clauses", "labels/val.tsv", "f1"),
        ("words", "text/val.txt", "mask_loss"),
    ):
        assert name in command("evaluate", model, "--task", task, "--data", encoder_data / file)[0]
    assert "Choose a task" in command("evaluate", model, "--data", encoder_data / file, status=2)[1]


def test_a_mistake_exits_with_2_and_one_line(tmp_path):
    out, errors = finish(start("train", "demo", "--out", tmp_path, "model.haeds=2"), 2)
    assert (out, errors.count("\n")) == ("", 1)


def test_running_out_of_memory_gets_advice(command, monkeypatch):
    def exhausted(*arguments):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 99 GB")

    monkeypatch.setattr("attn_jax.cli.commands.train", exhausted)
    assert "train.microbatches" in command("train", "demo", status=2)[1]


def test_help_needs_no_jax_and_imports_touch_no_device():
    script = """
import sys, attn_jax.cli
attn_jax.cli.arguments.make_parser().format_help()
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
import attn_jax.runner, attn_jax.cli.commands
assert not jax._src.xla_bridge.backends_are_initialized()
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"torch", "tensorflow", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_sigterm_leaves_no_file_and_the_input_is_never_appended_to(trained_run, tmp_path):
    process = start("translate", trained_run, "--output", tmp_path / "out.xz")
    while not any(tmp_path.iterdir()):
        assert process.poll() is None
        time.sleep(0.1)
    process.terminate()
    finish(process, 143)
    assert not any(tmp_path.iterdir())
    with write_lines(tmp_path / "in", SOURCES).open("a") as file:
        process = start("translate", trained_run, "--input", file.name, stdout=file)
    assert "input too" in finish(process, 2)[1]


def test_output_is_compressed_as_its_name_says(command, trained_run, translator, tmp_path):
    command("translate", trained_run, "--output", tmp_path / "a.bz2", stdin=SOURCES[0].encode())
    assert (
        bz2.decompress((tmp_path / "a.bz2").read_bytes()).decode().strip()
        == translator.translate(SOURCES[0])[0]
    )


@on_cpu_only
def test_a_text_is_not_taken_for_a_model_and_a_beam_must_fit(command, trained_run, monkeypatch):
    assert "standard input" in command("translate", trained_run, "Hello", status=2)[1]
    monkeypatch.setattr("attn_jax.inference.queues.memory_bytes", lambda: 10**7)
    assert (
        "Lower --beam"
        in command("translate", trained_run, "--beam", 1024, stdin=b"A dog.", status=2)[1]
    )
