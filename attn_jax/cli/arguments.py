"""Every command, and its own flags."""

import argparse
from collections.abc import Sequence

from attn_jax import __version__
from attn_jax.cli import flags
from attn_jax.cli.flags import Parser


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
    flags.config(train)
    train.add_argument(
        "--out", metavar="RUN", help="the run folder, local or gs:// (default: runs/CONFIG)"
    )
    flags.hosts(train)

    plan = command(
        "plan", "Say whether a run fits, and estimate its time. Exits with 1 if it does not fit."
    )
    flags.config(plan)
    plan.add_argument(
        "--tpu",
        metavar="SLICE",
        help="such as v5e-16, or 2xv5e-16 for two (default: the devices at hand)",
    )
    plan.add_argument("--gpu", metavar="CARDS", help="such as h100-8; none need be attached")
    flags.as_json(plan)

    audit = command(
        "audit",
        "Try a config's parts for leaks, NaN and wrong decoding. Exits with 1 on a failure.",
    )
    flags.config(audit)
    flags.as_json(audit)

    check = command("check", "Try the devices at hand, on every host. Exits with 1 on a failure.")
    check.add_argument(
        "--out", metavar="FOLDER", help="where to try a checkpoint, local or gs://; nothing stays"
    )
    flags.as_json(check)
    flags.hosts(check)

    prepare = command("prepare", "Download and tokenise a run's data, without training.")
    flags.config(prepare)

    sweep = command(
        "sweep", "Train every run of a study. Run it again to resume. Exits with 1 if any failed."
    )
    sweep.add_argument(
        "study", metavar="STUDY", help="a TOML file: a config, with variants or a grid, and seeds"
    )
    flags.overrides(sweep)
    sweep.add_argument("--out", metavar="FOLDER", help="local or gs:// (default: runs/STUDY)")
    sweep.add_argument("--dry-run", action="store_true", help="only check and list the runs")
    sweep.add_argument(
        "--shard",
        type=flags.shard,
        default=(0, 1),
        metavar="I/N",
        help="take part I of N, counted from 0 or from 1",
    )
    flags.hosts(sweep)

    compare = command(
        "compare",
        "Say whether a part is better than the paper's: as a language model, at recall and on longer "
        "texts. Run it again to resume.",
    )
    compare.add_argument(
        "name", metavar="NAME", help="of an attention, a feed-forward layer or a norm"
    )
    flags.overrides(compare)
    compare.add_argument("--baseline", metavar="NAME", help="(default: softmax, dense or layer)")
    compare.add_argument("--out", metavar="FOLDER", help="local or gs:// (default: runs/NAME)")
    flags.hosts(compare)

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
        "--baseline",
        metavar="NAME",
        help="the row or variant to judge against (default: the first)",
    )
    report.add_argument(
        "--measure", metavar="NAME", help="for the verdicts (default: the task's own)"
    )
    report.add_argument("--split", metavar="NAME", help="to score on (default: data.validation)")
    flags.tokenize(report)

    translate = command("translate", "Translate line by line.")
    flags.model(translate, several=True)
    flags.lines(translate)
    search = flags.search(translate)
    search.add_argument(
        "--n-best",
        type=int,
        metavar="N",
        help="print N outputs or samples a line: its number, score, text",
    )
    flags.sampling(search)

    generate = command(
        "generate",
        "Write what a causal model puts after each line, or what T5 or BART makes of it.",
    )
    flags.texts(generate)
    generate.add_argument(
        "--keep-special",
        action=argparse.BooleanOptionalAction,
        help="print <extra_id_0> and the like (default: if the prompt or the training had them)",
    )
    generate.add_argument(
        "--chat",
        action="store_true",
        help="each line is a user's message, or a JSON list of messages",
    )
    generate.add_argument(
        "--system", metavar="TEXT", help="with --chat: a system message to start with"
    )
    generate.add_argument("--json", action="store_true", help="print JSON, which keeps line breaks")
    flags.sampling(flags.search(generate))

    evaluate = command(
        "evaluate", "Score a model by its task's own measures, such as BLEU, accuracy or F1."
    )
    flags.model(evaluate, several=True)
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
        "--classes",
        type=lambda text: text.split(","),
        metavar="A,B",
        help="what the table's labels 0, 1 and so on stand for",
    )
    flags.may_abstain(evaluate)
    evaluate.add_argument(
        "--split",
        metavar="NAME",
        help="instead: of the model's own data (default: data.validation)",
    )
    evaluate.add_argument(
        "--metric", choices=("bleu", "rouge"), help="for written texts (default: task.metric)"
    )
    lengths = evaluate.add_argument_group("for a causal model")
    lengths.add_argument(
        "--length", type=flags.lengths, metavar="N,N", help="score the same tokens at each of these"
    )
    lengths.add_argument(
        "--by-position",
        action="store_true",
        help="draw the loss against the position, up to the longest --length or data.row_length",
    )
    evaluate.add_argument(
        "--out",
        metavar="FILE",
        help="draw --by-position, or a confusion matrix: .html, .png, .svg or .pdf",
    )
    flags.tokenize(evaluate)
    flags.encoding(evaluate)
    flags.as_json(evaluate)
    flags.sampling(flags.search(evaluate))

    classify = command("classify", "Label each line. A tab separates the two texts of a pair.")
    flags.texts(classify)
    classify.add_argument(
        "--labels",
        type=lambda text: [label.strip() for label in text.split(",")],
        metavar="A,B",
        help="for an NLI model: any labels to choose among",
    )
    classify.add_argument(
        "--hypothesis", metavar="TEXT", help='with --labels (default: "This example is {}.")'
    )
    flags.as_json(classify)

    predict = command(
        "predict", "Answer each line as the model's task does, a task of your own too."
    )
    flags.texts(predict)
    flags.as_json(predict)

    tag = command("tag", "Find the entities in each line, or tag each of its words.")
    flags.texts(tag)
    tag.add_argument(
        "--words", action="store_true", help="spaces part the words, and offsets count them"
    )
    flags.as_json(tag)

    answer = command(
        "answer",
        "Answer each line: a question, a tab and its context; or JSON with those two keys.",
    )
    flags.texts(answer)
    context = answer.add_mutually_exclusive_group()
    context.add_argument(
        "--context", metavar="TEXT", help="for all lines, which are then only questions"
    )
    context.add_argument("--context-file", metavar="FILE", help="likewise, of any length")
    flags.may_abstain(answer)
    flags.as_json(answer)

    embed = command(
        "embed", "Write a vector for each line: as JSON Lines, or to an --output that ends in .npy."
    )
    flags.texts(embed)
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
    flags.texts(fill)
    fill.add_argument("--top-k", type=int, default=5, metavar="K", help="guesses (default: 5)")
    flags.as_json(fill)

    attention = command("attention", "Draw what a model attends to in a text.")
    flags.model(attention)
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
    flags.search(attention)

    export = command("export", "Write a model as a small folder of its own.")
    flags.model(export, reads=False)
    export.add_argument("--out", required=True, metavar="FOLDER", help="a new folder")
    export.add_argument(
        "--format",
        choices=("attn-jax", "huggingface", "peft", "stablehlo"),
        default="attn-jax",
        help="who opens it; peft has only a run's adapters, and stablehlo needs only JAX",
    )
    return parser
