"""The flags that several commands share. Each function adds its own to a parser."""

import argparse
from typing import Any

from attn_jax.config.loading import presets

Parser = argparse.ArgumentParser


def config(parser: Parser) -> None:
    parser.add_argument(
        "config",
        metavar="CONFIG",
        help=f"a TOML file, or a preset: {', '.join(presets())}",
    )
    overrides(parser)


def overrides(parser: Parser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="section.key=value", help="changes to it"
    )


def model(parser: Parser, *, reads: bool = True, several: bool = False) -> None:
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
    group.add_argument("--task", metavar="NAME", help="of a multi-task model")
    if reads:
        parser.add_argument(
            "--too-long",
            choices=("cut",),
            help="cut a text that is over the limit, and do not refuse it",
        )
    devices = hosts(parser)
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


def hosts(parser: Parser) -> Any:
    group = parser.add_argument_group(
        "devices (hosts are found by themselves on Cloud TPU, Slurm, Open MPI and Kubernetes)"
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument(
        "--num-processes", type=int, metavar="N", help="how many run this command; 1 joins nobody"
    )
    group.add_argument("--process-id", type=int, metavar="I", help="which one this is, from 0")
    return group


def texts(parser: Parser) -> None:
    """For a command that answers each of some texts with a model."""
    model(parser)
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="in place of --input")
    lines(parser)


def lines(parser: Parser) -> None:
    parser.add_argument(
        "--input", metavar="FILE", help="plain or compressed (default: standard input)"
    )
    parser.add_argument("--output", metavar="FILE", help="(default: standard output)")
    encoding(parser)


def encoding(parser: Parser) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="of the input, if not UTF-8")


def tokenize(parser: Parser) -> None:
    parser.add_argument(
        "--tokenize",
        choices=("13a", "none", "intl", "zh", "char", "ja-mecab", "ko-mecab"),
        help="sacreBLEU's tokenizer",
    )


def may_abstain(parser: Parser) -> None:
    parser.add_argument(
        "--may-abstain",
        action=argparse.BooleanOptionalAction,
        help="whether an empty answer may be given (default: if the model was trained to)",
    )


def shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise argparse.ArgumentTypeError(f"write it as I/N, such as 1/4, not {text}")
    return int(index), int(count)


def lengths(text: str) -> list[int]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"write them as 128,512,2048, not {text}")
    return list(map(int, text.split(",")))


def as_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def sampling(group: Any) -> None:
    group.add_argument("--temperature", type=float, help="sample, at this temperature")
    group.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    group.add_argument(
        "--top-p", type=float, metavar="P", help="sample from the likeliest that reach P"
    )
    group.add_argument(
        "--mbr", type=int, metavar="N", help="of N samples, keep that which is most like the rest"
    )
    group.add_argument("--seed", type=int, help="for sampling (default: 0)")


def search(parser: Parser) -> Any:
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
    group.add_argument(
        "--split-sentences",
        action=argparse.BooleanOptionalAction,
        help="translate a line sentence by sentence (default: if the model learned from sentences)",
    )
    group.add_argument(
        "--placeholders",
        action=argparse.BooleanOptionalAction,
        help="keep each <b>, {name} and %%s (default: if the model learned from sentences)",
    )
    group.add_argument(
        "--repetition-penalty", type=float, metavar="P", help="above 1, tokens repeat less"
    )
    group.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before this; may be repeated"
    )
    group.add_argument("--batch-size", type=int, metavar="N", help="sentences decoded at once")
    return group
