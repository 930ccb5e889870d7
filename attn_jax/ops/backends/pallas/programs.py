"""Functions of scalars as lists of JAX's equations, and ways to run a part of one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

Apply = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}


class Unfit(Exception):
    """Says what the kernel cannot do."""


class Program(NamedTuple):
    inputs: Sequence[Any]
    equations: Sequence[core.JaxprEqn]
    outputs: Sequence[Any]

    def part(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> "Program":
        """Just what it takes to get from these variables to those."""
        given, needed, kept = set(inputs), set(variables(outputs)), []
        for equation in reversed(self.equations):
            if any(made in needed and made not in given for made in equation.outvars):
                kept.append(equation)
                needed.update(variables(equation.invars))
        return Program(inputs, kept[::-1], outputs)

    def giving(self, *numbers: int) -> "Program":
        return self.part(self.inputs, [self.outputs[number] for number in numbers])

    def used(self) -> set[Any]:
        read = [atom for equation in self.equations for atom in equation.invars]
        return set(variables([*read, *self.outputs]))

    def run(
        self, arguments: Sequence[Any], apply: Apply, literal: Callable[[Any], Any] | None = None
    ) -> list[Any]:
        """Inputs beyond the last argument must not be needed."""
        values = dict(zip(self.inputs, arguments, strict=False))

        def read(atom: Any) -> Any:
            if isinstance(atom, core.Literal):
                return atom.val if literal is None else literal(atom)
            return values[atom]

        for equation in self.equations:
            results = apply(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in self.outputs]

    def run_inline(
        self, arguments: Sequence[Any], apply: Apply, literal: Callable[[Any], Any] | None = None
    ) -> list[Any]:
        """`apply` is given primitives alone, so custom derivatives are lost."""

        def inline(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            inner = _called(equation)
            return (
                inner.run_inline(operands, apply, literal) if inner else apply(equation, operands)
            )

        return self.run(arguments, inline, literal)

    def primitives(self) -> Iterator[core.JaxprEqn]:
        for equation in self.equations:
            inner = _called(equation)
            yield from inner.primitives() if inner else [equation]

    def spelled(self) -> tuple[Any, ...]:
        """Equal for two programs that compute the same, though their variables are others."""
        steps = list[Any]()

        def apply(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
            steps.append((equation.primitive.name, str(equation.params), *operands))
            return [("step", len(steps), n) for n in range(len(equation.outvars))]

        inputs = [(number, str(each.aval.dtype)) for number, each in enumerate(self.inputs)]
        outputs = self.run_inline(inputs, apply, lambda x: (repr(x.val), str(x.aval.dtype)))
        return (*inputs, *steps, *outputs)

    def most_alive(self) -> int:
        """The largest number of values that must be held at once."""
        alive = set(variables(self.outputs))
        most = len(alive)
        for equation in reversed(list(self.primitives())):
            alive.update(variables(equation.invars))
            most = max(most, len(alive - set(self.inputs)))
            alive.difference_update(equation.outvars)
        return most


def traced(function: Callable[..., Any], dtypes: Sequence[Any]) -> tuple[Program, dict[Any, Any]]:
    """The function for scalars of these types, and the arrays that it closes over, by variable."""
    with jax.disable_jit():  # so that jax.numpy's functions leave primitives, not calls
        closed = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), each) for each in dtypes))
    jaxpr = closed.jaxpr
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    return Program(jaxpr.invars, jaxpr.eqns, jaxpr.outvars), constants


def bind(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """Applies an equation here, whatever mesh it was traced under."""
    primitive = equation.primitive
    result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def type_of(atom: Any) -> Any:
    """With a shape and a dtype, which JAX's annotations do not promise."""
    return atom.aval


def is_of_scalars(equation: core.JaxprEqn) -> bool:
    return not any(type_of(atom).shape for atom in (*equation.invars, *equation.outvars))


def _called(equation: core.JaxprEqn) -> Program | None:
    if equation.primitive.name not in _CALLS:
        return None
    inner = next(iter(core.jaxprs_in_params(equation.params)))
    return None if inner.constvars else Program(inner.invars, inner.eqns, inner.outvars)
