"""Checks a config's values against its annotations, however the config was made."""

import dataclasses
import enum
import math
import numbers
import os
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from attn_jax.errors import UserError, suggestion

_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_TYPE_NAMES[Any] = "a number, a text, true or false, or a list of those"  # type: ignore[index]


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` (left out if `open`) up to, and not including, `below`."""

    low: float
    below: float = math.inf
    open: bool = False

    def __contains__(self, value: float) -> bool:
        return (value > self.low if self.open else value >= self.low) and value < self.below

    def __str__(self) -> str:
        upper = "" if self.below == math.inf else f" and below {self.below}"
        return f"{'above' if self.open else 'at least'} {self.low}{upper}"


Count = Annotated[int, Range(1, below=2**31)]
Natural = Annotated[int, Range(0, below=2**31)]
Steps = Annotated[int, Range(1)]
Size = Annotated[int, Range(1, below=2**24)]
Depth = Annotated[int, Range(0, below=2**11)]  # each layer is traced, so more would seem to hang
Positive = Annotated[float, Range(0, open=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, below=1)]
Names = Annotated[str, "one name, or several with commas between"]


class Trait(enum.Enum):
    """What a key says of itself, beside its type."""

    MAY_CHANGE = "A run may be resumed with another value."
    FILLED_IN = "A run fills it in from its data."
    OWN = "It belongs to one run or import, so `init` does not hand it on."
    OWN_IF_SET = "It has no weights, so a run with `init` may bring its own."


MAY_CHANGE, FILLED_IN, OWN, OWN_IF_SET = Trait


def setting(default: Any, *traits: Trait) -> Any:
    return dataclasses.field(default=default, metadata={"traits": traits})


def keys_with(trait: Trait, cls: Any) -> list[str]:
    return [
        each.name for each in dataclasses.fields(cls) if trait in each.metadata.get("traits", ())
    ]


class Origin(NamedTuple):
    """Where a config's keys came from."""

    preset: str | None = None
    chosen: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()
    values: Mapping[str, Any] = {}
    """As we left them, so that a program's later changes show."""


class Checked:
    """Base of the config dataclasses: values are checked and normalised on construction."""

    _section: ClassVar[str]
    given_keys: frozenset[str]
    """Those that a program named in making it, which may well have their defaults."""

    def __new__(cls, **values: Any) -> Self:
        self = super().__new__(cls)
        # `dataclasses.replace` passes every key, which says nothing of those that were meant.
        named = () if values.keys() >= hints(cls).keys() else values
        object.__setattr__(self, "given_keys", frozenset(named))
        return self

    def __init_subclass__(cls, section: str) -> None:
        cls._section = section
        # IPython prefers a class's own `__repr__`, which a dataclass has, to an inherited display.
        cls._repr_pretty_ = Checked._repr_pretty_  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        for name, hint in hints(type(self)).items():
            key = f"{self._section}.{name}".lstrip(".")
            object.__setattr__(self, name, conform(getattr(self, name), hint, key))
        self._check()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """In a notebook: one key a line, spelled as an override."""

        def lines(prefix: str, value: Any) -> list[str]:
            if isinstance(value, dict):
                return [line for name in value for line in lines(f"{prefix}.{name}", value[name])]
            return [] if value in (None, (), "") else [f"{prefix.lstrip('.')} = {value}"]

        printer.text("\n".join(lines(self._section, as_dictionary(self))))  # type: ignore[call-overload]

    def _check(self) -> None:
        """Raises where keys contradict each other."""


def hints(cls: Any) -> dict[str, Any]:
    """The annotation of each of a config class's keys."""
    return {field.name: field.type for field in dataclasses.fields(cls) if field.compare}


def each_key(config: Checked, prefix: str = "") -> Iterator[tuple[str, Checked, str]]:
    """Each dotted key, with the section that holds it and its name there."""
    for name in hints(type(config)):
        if isinstance(value := getattr(config, name), Checked):
            yield from each_key(value, f"{prefix}{name}.")
        elif name == "tasks":
            for task, settings in value.items():
                yield from each_key(settings, f"tasks.{task}.")
        else:
            yield prefix + name, config, name


def keys_of(config: Checked) -> dict[str, Any]:
    """Each value by its dotted key."""
    return {key: getattr(section, name) for key, section, name in each_key(config)}


def default_of(section: Any, name: str) -> Any:
    field = section.__dataclass_fields__[name]
    return field.default_factory() if field.default is dataclasses.MISSING else field.default


def as_dictionary(config: Any) -> dict[str, Any]:
    """Its keys and values, nested."""
    return {k: v for k, v in dataclasses.asdict(config).items() if k in hints(type(config))}


def without_none(hint: Any) -> Any:
    """`X` from `X | None`; any other annotation as it is."""
    optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint)[0] if optional else hint


def conform(value: Any, hint: Any, key: str) -> Any:
    """`value` as the type that `hint` asks for, or an error that names `key`."""
    if isinstance(value, int) and value.bit_length() > 63:  # too long even to print
        raise UserError(f"{key} has a number of over 18 digits.")
    if without_none(hint) is not hint:
        return None if value in (None, "none") else conform(value, without_none(hint), key)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Names:
        listed = ",".join(conform(value, tuple[str, ...], key))
        return ",".join(name.strip() for name in listed.split(","))
    if hint is Any and isinstance(value, list | tuple):
        return tuple(conform(item, Any, key) for item in value)
    if hint is Any and isinstance(value, int | float | str):
        return value
    if origin is Annotated:
        value = conform(value, arguments[0], key)
        if value not in arguments[1]:
            raise UserError(f"{key} must be {arguments[1]}, not {value}.")
        return value
    if origin is Literal:
        if value not in arguments:
            raise UserError(f"{key} cannot be {value!r}. {suggestion(str(value), arguments)}")
        return value
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(conform(item, arguments[0], key) for item in items)
    if origin is Mapping and isinstance(value, Mapping):
        return {name: conform(item, arguments[1], f"{key}.{name}") for name, item in value.items()}
    if hint in (int, float):
        finite = isinstance(value, numbers.Real) and math.isfinite(value)
        if finite and not isinstance(value, bool) and (hint is float or value == int(value)):
            return hint(value)
    elif hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif hint is str and type(value) is int:  # a column's number, or a label such as 0
        return str(value)
    elif origin is None and hint is not Any and isinstance(value, hint):
        return value
    raise UserError(f"{key} must be {_TYPE_NAMES.get(hint, 'a table')}, not {value!r}.")
