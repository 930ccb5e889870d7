"""The kernels of a compiled program, read from its text. Each reads and writes its arrays once."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from attn_jax.planning.roofline import Exchange, Work, part_of

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_HEAD = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (\(.*?\)|\S+) ([\w\-]+)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_OPAQUE = re.compile(r'custom_call_target="((?:planned)?__cudnn\$fmha|tpu_custom_call|mosaic_gpu)')
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_FREE |= {"opt-barrier", "partition-id", "replica-id", "add-dependency", "async-update"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}


@dataclasses.dataclass(frozen=True)
class _Instruction:
    shapes: str
    operation: str
    inside: str
    """Its brackets."""
    rest: str

    @functools.cached_property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.\-]+)", self.inside)

    def named(self, attribute: str) -> list[str]:
        """The computations, or the numbers, that one of its attributes lists."""
        found = re.search(rf"\b(?:{attribute})=(\{{[^}}]*\}}|[^,\s]+)", self.rest)
        return re.findall(r"[\w.\-]+", found[1]) if found else []


_Computation = dict[str, _Instruction]


def compiled_work(text: str, devices: int) -> list[Work | Exchange]:
    """Kernels that are `opaque` come with no arithmetic."""
    computations, current, entry = dict[str, _Computation](), _Computation(), ""
    for line in text.splitlines():
        if head := _HEAD.match(line):
            current, entry = computations.setdefault(head[2], {}), head[2] if head[1] else entry
        elif found := _INSTRUCTION.match(line):
            current[found[1]] = _Instruction(*found.groups()[1:])
    return list(_Reader(computations, devices).walk(entry, 1))


class _Reader(NamedTuple):
    computations: dict[str, _Computation]
    devices: int

    def walk(self, name: str, times: float) -> Iterator[Work | Exchange]:
        within = self.computations[name]
        for each in within.values():
            operation = each.operation.removesuffix("-start")
            if operation in _FREE or operation.endswith("-done"):
                continue
            if operation == "while":
                yield from self.walk(each.named("body")[0], times * self._turns(each))
            elif operation in ("call", "async"):
                yield from self.walk(each.named("to_apply|calls")[0], times)
            elif operation == "conditional":
                names = each.named("branch_computations|true_computation")
                branches = [self.walk(branch, times / len(names)) for branch in names]
                yield from (item for branch in branches for item in branch)
            elif operation in COLLECTIVES:
                yield self._exchange(each, operation, within, times)
            else:
                scope = re.search(r'op_name="([^"]*)"', each.rest)
                part = part_of(scope[1] if scope else "")
                flops, moved = self._flops(each, within), self._moved(each, within)
                yield Work(part, flops, moved, times, opaque=bool(_OPAQUE.search(each.rest)))
                yield from self._exchanges_in(each, times)

    def _turns(self, loop: _Instruction) -> int:
        """Where XLA does not say, the limit in the loop's condition."""
        if known := re.search(r'known_trip_count":\s*\{"n":\s*"(\d+)"', loop.rest):
            return int(known[1])
        condition = self.computations[loop.named("condition")[0]].values()
        limits = (each.inside for each in condition if each.operation == "constant")
        return max((int(limit) for limit in limits if limit.isdecimal()), default=1)

    def _fused(self, each: _Instruction) -> _Computation:
        return self.computations[each.named("calls")[0]] if each.operation == "fusion" else {}

    def _exchanges_in(self, each: _Instruction, times: float) -> Iterator[Exchange]:
        for inner in (fused := self._fused(each)).values():
            if inner.operation in COLLECTIVES:
                yield self._exchange(inner, inner.operation, fused, times)

    def _exchange(
        self, each: _Instruction, kind: str, within: _Computation, times: float
    ) -> Exchange:
        devices = _group_size(each.rest) or self.devices
        given = sum(_bytes(within[name].shapes) for name in each.operands)
        return Exchange(kind, given * (devices if kind == "all-gather" else 1), devices, times)

    def _flops(self, each: _Instruction, within: _Computation) -> float:
        if fused := self._fused(each):
            return sum(self._flops(inner, fused) for inner in fused.values())
        if each.operation == "convolution":  # which is what a product becomes on a TPU
            labels = re.findall(r"dim_labels=\w+_(\w+)->", each.rest)[0]
            depth = _dimensions(within[each.operands[1]].shapes)[labels.index("i")]
            return 2 * depth * math.prod(_dimensions(each.shapes))
        if each.operation == "dot":
            axes = each.named("lhs_contracting_dims")
        elif found := re.search(
            r'gemm_backend_config.*?lhs_contracting_dimensions":\s*(\[.*?\])', each.rest
        ):
            axes = json.loads(found[1])
        else:
            return 0
        left = _dimensions(within[each.operands[0]].shapes)
        return 2 * math.prod(left[int(axis)] for axis in axes) * math.prod(_dimensions(each.shapes))

    def _moved(self, each: _Instruction, within: _Computation) -> float:
        shapes = each.shapes
        if each.operation == "custom-call":  # its workspace is reserved, and hardly touched
            shapes = re.sub(r"[su]8\[\d+\]", "", shapes)
        written, fused = _bytes(shapes), self._fused(each)
        if each.operation in _READS_A_PART:
            return 2 * written
        if each.operation == "dynamic-update-slice":
            return 2 * _bytes(within[each.operands[1]].shapes)
        if not fused:
            return written + sum(_bytes(within[name].shapes) for name in set(each.operands))
        for inner in fused.values():
            if inner.operation == "dynamic-update-slice":  # in place
                written -= _bytes(inner.shapes) - _bytes(fused[inner.operands[1]].shapes)
        inputs = (name for name, inner in fused.items() if inner.operation == "parameter")
        return max(written, 0) + sum(_read(name, fused) for name in inputs)


def _read(name: str, fused: _Computation) -> int:
    """Of one input of a fusion, which may take only some of it, such as one layer of a stack."""
    whole, total = _bytes(fused[name].shapes), 0
    for other, user in fused.items():
        if name not in user.operands:
            continue
        if user.operation == "bitcast":
            total += _read(other, fused) or whole * (other == next(reversed(fused)))
        elif user.operation in _READS_A_PART and name == user.operands[0]:
            total += _bytes(user.shapes)
        elif not (user.operation == "dynamic-update-slice" and name == user.operands[0]):
            return whole
    return min(total, whole)


def _group_size(attributes: str) -> int | None:
    """XLA lists the groups, gives their shape, or names axes of a mesh.

    >>> forms = "{{0,1},{2,3}}", "[2,4]<=[8]", "mesh['a'=2,'b'=8] {'b'}", "{}"
    >>> [_group_size(f"replica_groups={form}") for form in forms]
    [2, 4, 8, None]
    """
    groups = attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", groups):
        return listed[1].count(",") + 1
    if shaped := re.match(r"\[\d+,(\d+)\]<=", groups):
        return int(shaped[1])
    if named := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    return None


def _dimensions(shapes: str) -> list[int]:
    """Of the first array."""
    return [int(size) for size in _ARRAY.findall(shapes)[0][1].split(",") if size]


def _bytes(shapes: str) -> int:
    return sum(
        math.prod(int(size) for size in sizes.split(",") if size) * int(bits or 8) // 8
        for bits, sizes in _ARRAY.findall(shapes)
    )
