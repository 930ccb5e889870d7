"""Every command and flag."""

import argparse
from collections.abc import Sequence
from typing import Any

from attn_jax import __version__
from attn_jax.config import presets

Parser = argparse.ArgumentParser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = make_parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse fills a list of positionals only once, and overrides may stand on both sides of a flag.
    for name in ("overrides", "texts", "folders", "models"):
        if hasattr(arguments, name):
            getattr(arguments, name).extend(word for word in rest if not word.startswith("-"))
            rest = [word for word in rest if word.startswith("-")]
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def make_parser() -> Parser:
    parser = Parser(
        prog="attn-jax",
        description="Train and use the Transformer and BERT.",
        epilog="Start with: attn-jax train demo --out runs/demo",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"attn-jax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Parser:
        made = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        made.add_argument(
            "--import",
            action="append",
            default=[],
            dest="imports",
            metavar="FILE_OR_MODULE",
            help="first run your own code, which registers attention or tasks; may be repeated",
        )
        return made

    train = command("train", "Train a model. Run it again to resume.")
    _config(train)
    train.add_argument(
        "--out", metavar="RUN", help="the run folder, local or gs:// (default: runs/CONFIG)"
    )
    _hosts(train)

    plan = command(
        "plan", "Say whether a run fits, and estimate its time. Exits with 1 if it does not fit."
    )
    _config(plan)
    plan.add_argument(
        "--tpu",
        metavar="SLICE",
        help="such as v5e-16, or 2xv5e-16 for two (default: the devices at hand)",
    )
    plan.add_argument("--gpu", metavar="CARDS", help="such as h100-8; none need be attached")
    _json(plan)

    check = command("check", "Try the devices at hand, on every host. Exits with 1 on a failure.")
    check.add_argument(
        "--out", metavar="FOLDER", help="where to try a checkpoint, local or gs://; nothing stays"
    )
    _json(check)
    _hosts(check)

    prepare = command("prepare", "Download and tokenise a run's data, without training.")
    _config(prepare)

    sweep = command(
        "sweep", "Train every run of a study. Run it again to resume. Exits with 1 if any failed."
    )
    sweep.add_argument(
        "study", metavar="STUDY", help="a TOML file: a config, with variants or a grid, and seeds"
    )
    _overrides(sweep)
    sweep.add_argument("--out", metavar="FOLDER", help="local or gs:// (default: runs/STUDY)")
    sweep.add_argument("--dry-run", action="store_true", help="only check and list the runs")
    sweep.add_argument(
        "--shard",
        type=_shard,
        default=(0, 1),
        metavar="I/N",
        help="take part I of N, counted from 0 or from 1",
    )
    _hosts(sweep)

    report = command("report", "Compare the runs of studies, or any runs, in a table.")
    report.add_argument("folders", nargs="+", metavar="FOLDER", help="a study's folder, or a run's")
    report.add_argument(
        "--out", metavar="FILE", help=".md, .csv, .tex, .txt, or .html with learning curves"
    )
    report.add_argument(
        "--format",
        choices=("text", "markdown", "csv", "latex", "html"),
        help="(default: as --out ends, or text)",
    )
    report.add_argument(
        "--baseline", metavar="NAME", help="the row to test against (default: the first)"
    )
    report.add_argument("--split", metavar="NAME", help="to score on (default: data.validation)")
    _tokenize(report)

    translate = command("translate", "Translate line by line.")
    _model(translate, several=True)
    _lines(translate)
    search = _search(translate)
    _split_sentences(search)
    search.add_argument(
        "--n-best", type=int, metavar="N", help="print N rows a line: line number, score, text"
    )
    _sampling(search)

    generate = command(
        "generate",
        "Write what a causal model puts after each line, or what T5 or BART makes of it.",
    )
    _texts(generate)
    generate.add_argument(
        "--keep-special",
        action=argparse.BooleanOptionalAction,
        help="print <extra_id_0> and the like (default: if the model was trained on them)",
    )
    generate.add_argument("--json", action="store_true", help="print JSON, which keeps line breaks")
    _sampling(_search(generate))

    evaluate = command(
        "evaluate", "Score a model by its task's own measures, such as BLEU, accuracy or F1."
    )
    _model(evaluate, several=True)
    evaluate.add_argument("--source", metavar="FILE", help="the text to translate")
    evaluate.add_argument("--reference", metavar="FILE", help="its translations, line for line")
    evaluate.add_argument(
        "--data",
        metavar="FILE",
        help="instead: a table of pairs or of labelled texts, or plain text",
    )
    evaluate.add_argument(
        "--columns",
        type=lambda text: text.split(","),
        metavar="A[,B]",
        help="the table's texts, by name or number",
    )
    evaluate.add_argument("--label", metavar="COLUMN", help="the table's labels")
    evaluate.add_argument(
        "--split",
        metavar="NAME",
        help="instead: of the model's own data (default: data.validation)",
    )
    evaluate.add_argument(
        "--metric", choices=("bleu", "rouge"), help="for written texts (default: task.metric)"
    )
    _tokenize(evaluate)
    _encoding(evaluate)
    _json(evaluate)
    _split_sentences(_search(evaluate))

    classify = command("classify", "Label each line. A tab separates the two texts of a pair.")
    _texts(classify)
    _json(classify)

    predict = command(
        "predict", "Answer each line as the model's task does, a task of your own too."
    )
    _texts(predict)
    _json(predict)

    tag = command("tag", "Find the entities in each line, or tag each of its words.")
    _texts(tag)
    tag.add_argument(
        "--words", action="store_true", help="spaces part the words, and offsets count them"
    )
    _json(tag)

    answer = command(
        "answer",
        "Answer each line: a question, a tab and its context; or JSON with those two keys.",
    )
    _texts(answer)
    context = answer.add_mutually_exclusive_group()
    context.add_argument(
        "--context", metavar="TEXT", help="for all lines, which are then only questions"
    )
    context.add_argument("--context-file", metavar="FILE", help="likewise, of any length")
    answer.add_argument(
        "--may-abstain",
        action=argparse.BooleanOptionalAction,
        help="whether an empty answer may be given (default: if the model was trained to)",
    )
    _json(answer)

    embed = command(
        "embed", "Write a vector for each line: as JSON Lines, or to an --output that ends in .npy."
    )
    _texts(embed)
    embed.add_argument(
        "--pooling",
        choices=("model", "mean", "first"),
        default="model",
        help="(default: the model's own recipe)",
    )
    embed.add_argument(
        "--prompt", metavar="NAME", help="one of the recipe's prompts, such as query"
    )

    fill = command("fill-mask", "Guess the [MASK] in each line.")
    _model(fill)
    fill.add_argument("texts", nargs="*", metavar="TEXT", help="in place of --input")
    fill.add_argument("--top-k", type=int, default=5, metavar="K", help="guesses (default: 5)")
    _lines(fill)
    _json(fill)

    attention = command("attention", "Draw what a model attends to in a text.")
    _model(attention)
    attention.add_argument("text", metavar="TEXT")
    attention.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help=".html for a page; .png, .svg or .pdf for a plot",
    )
    attention.add_argument(
        "--target",
        metavar="TEXT",
        help="in place of the model's own translation; for an encoder, the second text of a pair",
    )
    attention.add_argument("--words", action="store_true", help="merge subwords into words")
    attention.add_argument(
        "--kind",
        choices=("encoder", "decoder", "cross"),
        help="to plot, or to open the page on (default: cross, or encoder)",
    )
    attention.add_argument(
        "--layer", type=int, metavar="N", help="likewise, from 0 (default: all; on a page, 0)"
    )
    attention.add_argument("--head", type=int, metavar="N", help="likewise (default: all)")
    _search(attention)

    export = command("export", "Write a model as a small folder of its own.")
    _model(export, tasks=False)
    export.add_argument("--out", required=True, metavar="FOLDER", help="a new folder")
    export.add_argument(
        "--format",
        choices=("attn-jax", "huggingface", "peft", "stablehlo"),
        default="attn-jax",
        help="who opens it; peft has only a run's adapters, and stablehlo needs only JAX",
    )
    return parser


def _config(parser: Parser) -> None:
    parser.add_argument(
        "config",
        metavar="CONFIG",
        help=f"a TOML file, or a preset: {', '.join(presets())}",
    )
    _overrides(parser)


def _overrides(parser: Parser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="section.key=value", help="changes to it"
    )


def _model(parser: Parser, *, tasks: bool = True, several: bool = False) -> None:
    meaning = "a run folder, an exported folder or a Hugging Face name"
    if several:
        parser.add_argument(
            "models", nargs="+", metavar="MODEL", help=f"{meaning}; several make an ensemble"
        )
    else:
        parser.add_argument("model", metavar="MODEL", help=meaning)
    group = parser.add_argument_group("which model")
    group.add_argument(
        "--checkpoint",
        type=lambda text: int(text) if text.isdecimal() else text,
        help="of a run: best, last or a step",
    )
    group.add_argument(
        "--average", type=int, metavar="N", help="of a run: the mean of its last N checkpoints"
    )
    if tasks:
        group.add_argument("--task", metavar="NAME", help="of a multi-task model")
    devices = _hosts(parser)
    devices.add_argument(
        "--fsdp", type=int, default=1, metavar="N", help="split the weights over N devices"
    )
    devices.add_argument(
        "--tensor", type=int, default=1, metavar="N", help="split the heads over N devices"
    )
    devices.add_argument(
        "--dtype", choices=("auto", "float32", "bfloat16"), help="of the activations"
    )
    devices.add_argument(
        "--weights",
        choices=("float32", "bfloat16", "int8"),
        help="round them, for memory and speed",
    )


def _hosts(parser: Parser) -> Any:
    group = parser.add_argument_group(
        "devices (hosts are found by themselves on Cloud TPU, Slurm, Open MPI and Kubernetes)"
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument(
        "--num-processes", type=int, metavar="N", help="how many run this command; 1 joins nobody"
    )
    group.add_argument("--process-id", type=int, metavar="I", help="which one this is, from 0")
    return group


def _texts(parser: Parser) -> None:
    """For a command that answers each of some texts with a model."""
    _model(parser)
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="in place of --input")
    _lines(parser)


def _lines(parser: Parser) -> None:
    parser.add_argument(
        "--input", metavar="FILE", help="plain or compressed (default: standard input)"
    )
    parser.add_argument("--output", metavar="FILE", help="(default: standard output)")
    _encoding(parser)


def _encoding(parser: Parser) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="of the input, if not UTF-8")


def _tokenize(parser: Parser) -> None:
    parser.add_argument(
        "--tokenize",
        choices=("13a", "none", "intl", "zh", "char", "ja-mecab", "ko-mecab"),
        help="sacreBLEU's tokenizer",
    )


def _split_sentences(parser: Parser) -> None:
    parser.add_argument(
        "--split-sentences", action="store_true", help="translate a line sentence by sentence"
    )


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise argparse.ArgumentTypeError(f"write it as I/N, such as 1/4, not {text}")
    return int(index), int(count)


def _json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _sampling(group: Any) -> None:
    group.add_argument("--temperature", type=float, help="sample, at this temperature")
    group.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    group.add_argument(
        "--top-p", type=float, metavar="P", help="sample from the likeliest that reach P"
    )
    group.add_argument("--seed", type=int, help="for sampling (default: 0)")


def _search(parser: Parser) -> Any:
    group = parser.add_argument_group("search (by default, as the model's config says)")
    group.add_argument("--to", metavar="LANGUAGE", help="to write, if the model has several")
    group.add_argument(
        "--from",
        dest="source_language",
        metavar="LANGUAGE",
        help="of the input, for M2M-100 and NLLB",
    )
    group.add_argument("--beam", type=int, metavar="N", help="beam width; 1 is greedy")
    group.add_argument(
        "--length-penalty", type=float, metavar="ALPHA", help="higher favours longer outputs"
    )
    group.add_argument("--max-length", type=int, metavar="N", help="tokens in an output, at most")
    group.add_argument("--min-length", type=int, metavar="N", help="and at least")
    group.add_argument(
        "--prefix", metavar="TEXT", help='put before each line: "translate English to German: "'
    )
    group.add_argument(
        "--shortlist",
        metavar="FILE",
        help="for speed, write only the tokens of this target-language text",
    )
    group.add_argument(
        "--glossary",
        metavar="FILE",
        help="a table of terms, and of what each must be translated as",
    )
    group.add_argument("--batch-size", type=int, metavar="N", help="sentences decoded at once")
    return group
