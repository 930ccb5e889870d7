"""Promise 1: whatever a release offered keeps working. `offered.json` is the record of it.

`python -m tests.promises.test_offered` adds what is new to the record, and removes nothing.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import typing
from pathlib import Path

import attn_jax as aj
from attn_jax.cli.arguments import make_parser
from attn_jax.config.checks import without_none
from attn_jax.config.loading import STUDY_KEYS
from attn_jax.config.tables import flatten, hint_of, to_table

RECORD = Path(__file__).with_name("offered.json")


def parameters(function):
    """One fact for each, which holds for as long as every call that used it does."""
    facts = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else "=" + spelled(each.default)
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts.append("*" if each.kind == each.VAR_POSITIONAL else "**")
        elif each.name not in ("self", "cls") and not each.name.startswith("_"):
            facts.append(f"{place}:" * (each.kind != each.KEYWORD_ONLY) + each.name + default)
    return facts


def spelled(value):
    plain = isinstance(value, int | float | str | tuple | enum.Enum | None)
    return repr(value) if plain else getattr(value, "__name__", "...")


def python_names():
    for package in (aj, *(importlib.import_module(f"attn_jax.{name}") for name in aj._PACKAGES)):
        for name in package.__all__:
            thing, path = getattr(package, name), f"{package.__name__}.{name}"
            if not inspect.isclass(thing):
                yield path, parameters(thing)
                continue
            ours = [cls for cls in thing.__mro__ if cls.__module__.startswith("attn_jax")]
            made = thing.__new__ if issubclass(thing, tuple) else thing.__init__
            # These are only ever returned: their fields are offered, and their constructors are not.
            returned = name in ("Pipeline", "Predictor") or not inspect.isfunction(made)
            yield (
                path,
                []
                if returned or (dataclasses.is_dataclass(thing) and package is aj.runner)
                else parameters(made),
            )
            for cls in ours:
                for member in {*vars(cls), *vars(cls).get("__annotations__", ())}:
                    if member == "__call__" or not member.startswith("_"):
                        value = getattr(thing, member, None)
                        yield (
                            f"{path}.{member}",
                            parameters(value)
                            if inspect.isfunction(value) or inspect.ismethod(value)
                            else [],
                        )


def flags():
    (commands,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        places = [action.metavar for action in parser._actions if not action.option_strings]
        yield f"attn-jax {command}", [f"{place}:{name}=" for place, name in enumerate(places)]
        for action in parser._actions:
            for flag in action.option_strings:
                yield (
                    f"attn-jax {command} {flag}",
                    [f"{choice}=" for choice in action.choices or ()],
                )


def config_keys():
    for key, default in [*flatten(to_table(aj.Config())), ("mesh.data", "none")]:
        hint = without_none(hint_of(key))
        choices = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
        yield f"key {key}", [f"default={default!r}", *(f"{choice}=" for choice in choices)]
    yield "presets", [f"{name}=" for name in aj.config.presets()]
    yield "study keys", [f"{name}=" for name in STUDY_KEYS]


def offered():
    return dict(sorted([*python_names(), *flags(), *config_keys()]))


def breaks(before, now):
    """What is gone or changed, and each new parameter that a call must give."""
    found = [f"{name} is gone" for name in before if name not in now]
    for name in before.keys() & now.keys():
        found += [f"{name} lost {fact}" for fact in before[name] if fact not in now[name]]
        new = [fact for fact in now[name] if fact not in before[name]]
        found += [f"{name} now needs {fact}" for fact in new if not {"=", "*"} & set(fact)]
    return found


def test_all_that_was_offered_is_still_there():
    assert breaks(json.loads(RECORD.read_text()), offered()) == []


def test_nothing_is_offered_by_accident():
    assert offered() == json.loads(RECORD.read_text()), (
        "If it is meant: python -m tests.promises.test_offered"
    )


def test_the_check_tells_a_break_from_an_addition():
    before = {"f": parameters(lambda x, *, a=1: 0)}
    for other in (lambda y, *, a=1: 0, lambda x, *, a=2: 0, lambda x, *, b, a=1: 0, lambda x: 0):
        assert breaks(before, {"f": parameters(other)})
    assert not breaks(before, {"f": parameters(lambda x, *, b=0, a=1: 0)})


if __name__ == "__main__":
    if RECORD.exists() and (found := breaks(json.loads(RECORD.read_text()), offered())):
        raise SystemExit("\n".join(found))
    lines = (f" {json.dumps(name)}: {json.dumps(facts)}" for name, facts in offered().items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
