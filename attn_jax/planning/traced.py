"""The kernels that a compiler would make of a traced program, where there is no compiler to ask.

Elementwise operations are taken to fuse. An array is stored only where a product, a kernel, a loop
or a sum needs it, or where working it out again would read much more.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from attn_jax.planning.roofline import Exchange, Work, part_of

Share = Callable[[tuple[int, ...], str], float]
"""From an array's shape, and the part that uses it, to how much of it one device has."""

_VIEWS = {"reshape", "squeeze", "transpose", "sharding_constraint", "name", "stop_gradient"}
_SLICES = {"slice", "dynamic_slice", "gather", "split"}
_WHOLE_PASSES = ("reduce_", "arg", "cum", "scatter", "sort", "top_k")
_EXCHANGES = {"psum": "all-reduce", "all_gather": "all-gather", "reduce_scatter": "reduce-scatter"}
_EXCHANGES |= {"all_to_all": "all-to-all", "ppermute": "collective-permute"}
_GPU_PRODUCTS = {
    f"attention_{name}": count
    for name, count in {"forward": 2, "d_queries": 3, "d_keys": 4, "d_pairs": 2}.items()
}
# What may be read in place of an array, in times its size: by a product, and by anything else.
_MOST_FUSED_IN, _MOST_REREAD = 2.1, 4


@dataclasses.dataclass(eq=False)
class _Array:
    size: float
    """Bytes on one device."""
    part: str = "rest"
    sources: "frozenset[_Array] | None" = None
    """The stored arrays that it is worked out from. None if it is stored itself."""

    @property
    def reads(self) -> "frozenset[_Array]":
        return frozenset([self]) if self.sources is None else self.sources


def traced_work(jaxpr: Any, share: Share, devices: int, *, tile: int = 1) -> list[Work | Exchange]:
    """`tile` is the width to which the chip pads both sides of a product's right factor."""
    live = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]
    walk = _Walk([], share, 1 / devices, tile)
    walk.body(live)
    # A compiler joins the sums over devices, of which a trace has one for each array.
    sums, others = collections.Counter[tuple[int, float]](), list[Work | Exchange]()
    for item in walk.found:
        if isinstance(item, Exchange) and item.kind == "all-reduce":
            sums[item.devices, item.times] += int(item.size)
        else:
            others.append(item)
    return others + [Exchange("all-reduce", size, *how) for how, size in sums.items()]


@dataclasses.dataclass(frozen=True)
class _Walk:
    found: list[Work | Exchange]
    share: Share
    flops_share: float
    tile: int
    times: float = 1
    scope: str = ""
    mesh: Any = None
    """Inside a `shard_map`, where shapes are those of one device."""

    def body(self, jaxpr: Any) -> None:
        """A program, or one turn of a loop. Its results are written together."""
        part = part_of(self.scope)
        results = self._inline(jaxpr, [_Array(self._size(var, part), part) for var in jaxpr.invars])
        for part in {each.part for each in results}:
            self._store(*(each for each in results if each.part == part))

    def _inline(self, jaxpr: Any, inputs: Sequence[_Array]) -> list[_Array]:
        known, parts = dict(zip(jaxpr.invars, inputs, strict=True)), dict[Any, _Array]()

        def read(var: Any, part: str = "") -> _Array:
            found = _Array(0) if isinstance(var, core.Literal) else known.get(var) or _Array(0)
            if part != "optimizer" or (size := self._size(var, part)) >= found.size:
                return found
            # Of a weight, a moment or a gradient, the update reads only this device's part.
            is_stored = found.sources is None or _total(found.sources) > found.size
            self._store(*[found] * is_stored)
            return parts.setdefault(
                var, _Array(size * min(1, _total(found.reads) / found.size), part)
            )

        for equation in jaxpr.eqns:
            walk = dataclasses.replace(
                self, scope=f"{self.scope}/{equation.source_info.name_stack}"
            )
            outputs = walk.apply(
                equation, [read(var, part_of(walk.scope)) for var in equation.invars]
            )
            known.update(zip(equation.outvars, outputs, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def apply(self, equation: Any, inputs: list[_Array]) -> list[_Array]:
        name, part = equation.primitive.name, part_of(self.scope)
        inner = list(core.jaxprs_in_params(equation.params))
        outputs = [_Array(self._size(var, part), part) for var in equation.outvars]
        if name == "sharding_constraint" and inputs[0].part == "optimizer" != part:
            self._store(*inputs)  # the parts of a weight, which are gathered as they are
            return outputs
        if name in _VIEWS or (name == "broadcast_in_dim" and _is_reshape(equation)):
            return inputs[:1]
        if name == "optimization_barrier":
            self._store(*inputs)
            return inputs
        if name == "dynamic_update_slice":
            self._kernel(part, 0, inputs[1:2], inputs[1:2])
        elif name in _SLICES:
            self._store(inputs[0])
            for each in outputs:
                each.sources = frozenset([_Array(each.size)])
        elif name.startswith(_WHOLE_PASSES):
            self._kernel(part, 0, inputs, outputs)
        elif flops := _arithmetic(equation, self.tile):
            for each in inputs:
                if name != "dot_general" or _total(each.reads) > _MOST_FUSED_IN * each.size:
                    self._store(each)
            self._kernel(part, flops * self.flops_share, inputs, outputs, name != "dot_general")
        elif kind := _EXCHANGES.get(name.removesuffix("_invariant")):
            self._exchange(kind, equation, inputs, outputs)
        elif name in ("scan", "while", "cond", "shard_map"):
            self._store(*inputs)
            for body in inner:
                self._within(equation, len(inner)).body(body)
        elif inner and len(inner[0].invars) == len(inputs):
            return self._inline(inner[0], inputs)
        else:
            for each in outputs:
                each.sources = frozenset().union(*(given.reads for given in inputs))
                if _total(each.sources) > _MOST_REREAD * each.size:
                    self._store(each)
        return outputs

    def _within(self, equation: Any, bodies: int) -> "_Walk":
        if equation.primitive.name == "shard_map":
            whole: Any = {"share": lambda *_: 1, "flops_share": 1}
            return dataclasses.replace(self, mesh=equation.params["mesh"], **whole)
        turns = (
            1 / bodies if equation.primitive.name == "cond" else equation.params.get("length", 1)
        )
        return dataclasses.replace(self, times=self.times * turns)

    def _exchange(self, kind: str, equation: Any, *sides: list[_Array]) -> None:
        axes = jax.tree.leaves(equation.params.get("axes", equation.params.get("axis_name")))
        devices = math.prod(self.mesh.shape[axis] for axis in axes)
        if devices > 1:
            self._store(*sides[0])
            self.found.append(Exchange(kind, max(map(_total, sides)), devices, self.times))

    def _store(self, *arrays: _Array) -> None:
        if waiting := {each for each in arrays if each.sources is not None}:
            self._kernel(arrays[-1].part, 0, waiting, waiting)
        for each in waiting:
            each.sources = None

    def _kernel(
        self, part: str, flops: float, inputs: Any, outputs: Any, opaque: bool = False
    ) -> None:
        read = frozenset().union(*(each.reads for each in inputs))
        self.found.append(Work(part, flops, _total(read) + _total(outputs), self.times, opaque))

    def _size(self, var: Any, part: str) -> float:
        shape = getattr(var.aval, "shape", ())
        width = getattr(getattr(var.aval, "dtype", None), "itemsize", 0)
        return math.prod(shape) * width * self.share(shape, part)


def _is_reshape(equation: Any) -> bool:
    """Whether it only adds axes of length 1."""
    return math.prod(equation.invars[0].aval.shape) == math.prod(equation.outvars[0].aval.shape)


def _total(arrays: Any) -> float:
    return sum(each.size for each in arrays)


def _arithmetic(equation: Any, tile: int) -> float:
    """Of a product or of a kernel, which is never 0. Anything else has none."""
    name = equation.primitive.name
    shapes: list[Any] = [getattr(var.aval, "shape", ()) for var in equation.invars]
    if name == "dot_general":
        (contracted, _), (batch, _) = equation.params["dimension_numbers"]
        depth, count = (math.prod(shapes[0][axis] for axis in axes) for axes in (contracted, batch))
        sides = sorted(math.prod(shape) // max(1, depth * count) for shape in shapes)
        return 2 * count * (depth + -depth % tile) * (sides[0] + -sides[0] % tile) * sides[1]
    if name == "pallas_call":  # as if no block were skipped
        grid = (size for size in equation.params["grid_mapping"].grid if isinstance(size, int))
        return math.prod(grid) * max(1, products_in(equation.params["jaxpr"], tile))
    if name == "mpmd_map" and (count := _GPU_PRODUCTS.get(equation.params["name"])):  # likewise
        q, k = [shape for shape in shapes if len(shape) == 4][:2]
        return 2 * count * math.prod(q) * k[1]
    if name.startswith("dot_product_attention"):  # cuDNN: two products forward, and five backward
        return (10 if "bwd" in name else 4) * math.prod(shapes[0]) * shapes[1][1]
    return 0


def products_in(jaxpr: Any, tile: int = 1) -> float:
    """The arithmetic of its matrix products. A choice counts as its costliest branch."""
    total = 0.0
    for equation in jaxpr.eqns:
        if flops := _arithmetic(equation, tile):
            total += flops
        elif inner := [products_in(each, tile) for each in core.jaxprs_in_params(equation.params)]:
            turns = equation.params["length"] if equation.primitive.name == "scan" else 1
            total += turns * max(inner)
    return total
