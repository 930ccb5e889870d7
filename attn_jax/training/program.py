"""The step laid out on a mesh and compiled, and the state that it starts from."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from attn_jax import notices
from attn_jax.config import Config
from attn_jax.errors import MEMORY_ADVICE, UserError, first_line
from attn_jax.models.weights import Axes, Weights
from attn_jax.ops import backends
from attn_jax.ops.device import device_of
from attn_jax.ops.fast.products import true_float32
from attn_jax.parallel.compiling import compiler_options, overlap_options
from attn_jax.parallel.machine import GIB, memory_bytes
from attn_jax.parallel.mesh import AnyMesh
from attn_jax.parallel.rules import (
    batch_sharding,
    described,
    place,
    replicated,
    shared_among_cores,
    weight_shardings,
)
from attn_jax.training.gradients import Losses, Objective
from attn_jax.training.optimizer import Optimizer, trainable_names
from attn_jax.training.splitting import Splitting, share_kept, split, whole
from attn_jax.training.stacking import Stacking
from attn_jax.training.step import Signals, State, initial_state, train_step

_SIGNAL_TYPES = (np.int32, np.float32, np.float32, np.int32, np.uint32)


@dataclasses.dataclass(frozen=True)
class Program:
    """Needs only shapes, so the mesh may be of devices that are not attached."""

    config: Config
    mesh: AnyMesh
    objective: Objective
    optimizer: Optimizer
    weight_shapes: Weights
    weight_axes: Mapping[str, Axes]
    batch_shapes: Any
    base_names: frozenset[str] = frozenset()
    scanned: tuple[str, ...] = ()
    """The lists of layers, such as `encoder.layers`, whose state the step takes stacked."""

    @functools.cached_property
    def stacking(self) -> Stacking:
        return Stacking.of(self.weight_shapes, self.scanned, self.base_names)

    @functools.cached_property
    def state_shapes(self) -> State:
        """With the sharding of every array."""
        shapes = jax.eval_shape(self._state_of, self.weight_shapes)
        shardings = weight_shardings(shapes, self.mesh, axes=self.weight_axes)
        if device_of(self.mesh).shares_host_memory and self.mesh.size == self.mesh.shape["data"]:
            shardings = shardings._replace(
                optimizer=shared_among_cores(shapes.optimizer, self.mesh)
            )
        # Only Adam works number by number. Another rule would gather the parts again and again.
        elif device_of(self.mesh).splits_update and self.mesh.shape["data"] > 1 and self._is_adam:
            names = trainable_names(shapes.weights, self.config.train.freeze)
            weights = {name: split(shapes.weights[name], shardings.weights[name]) for name in names}
            moments = jax.tree.map(split, shapes.optimizer, shardings.optimizer)
            shardings = shardings._replace(weights=shardings.weights | weights, optimizer=moments)
        return described(shapes, shardings)

    @property
    def _is_adam(self) -> bool:
        return self.optimizer.scheduled and self.config.optimizer.kind == "adam"

    @property
    def activations(self) -> str:
        dtype = self.config.model.dtype
        return device_of(self.mesh).activations if dtype == "auto" else dtype

    @functools.cached_property
    def splitting(self) -> Splitting:
        """By the names that the step has."""
        weights = self.stacking.stacked(self.state_shapes.weights).items()
        own = {
            n: w.sharding
            for n, w in weights
            if share_kept(w.sharding) < share_kept(whole(w.sharding))
        }
        return Splitting(own, self.activations)

    def gathered(self, weights: Weights) -> Weights:
        """As inference wants them, with a whole copy on each device of `data`."""
        if not self.splitting.shardings:
            return weights
        return jax.device_put(weights, {name: whole(w.sharding) for name, w in weights.items()})

    @property
    def state_bytes(self) -> int:
        """On one device."""
        leaves = jax.tree.leaves(self.state_shapes)
        return sum(
            leaf.dtype.itemsize * math.prod(leaf.sharding.shard_shape(leaf.shape))
            for leaf in leaves
        )

    @functools.cached_property
    def traced(self) -> jax.stages.Traced:
        def losses(weights: Weights, batch: Any, key: jax.Array) -> Losses:
            return self.objective.losses(self.stacking.named(weights), batch, key)

        state, objective = (
            self.stacking.stacked(self.state_shapes),
            self.objective._replace(losses=losses),
        )
        state_shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
        step = jax.jit(
            functools.partial(train_step, self.config, objective, self.optimizer, self.splitting),
            out_shardings=(state_shardings, replicated(self.mesh)),
            donate_argnums=0,
        )
        batch = described(self.batch_shapes, batch_sharding(self.mesh, axis=1))
        signals = described([np.zeros(self.mesh.size, t) for t in _SIGNAL_TYPES], self._each)
        with self._on_its_mesh():
            return step.trace(state, batch, Signals(*signals))

    @functools.cached_property
    def lowered(self) -> tuple[jax.stages.Lowered, list[str]]:
        """The step, and the attention back ends in it."""
        traced, platform = self.traced, device_of(self.mesh).platform
        platforms = (platform,) if isinstance(self.mesh, AbstractMesh) else None
        with self._on_its_mesh():
            return traced.lower(lowering_platforms=platforms), sorted(
                backends.used_in(traced.jaxpr)
            )

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        """Compiled ahead of time, a step can never compile again unnoticed."""
        lowered, options = self.lowered[0], compiler_options(self.mesh)
        if overlap := overlap_options(self.mesh):
            try:
                return lowered.compile(options | overlap)
            except jax.errors.JaxRuntimeError as error:  # some chips refuse them only now
                notices.say(
                    f"Compiling again, without overlapping collectives. {first_line(error)}"
                )
        return lowered.compile(options)

    @contextlib.contextmanager
    def _on_its_mesh(self) -> Iterator[None]:
        abstract = isinstance(self.mesh, AbstractMesh)
        with (
            (jax.sharding.use_abstract_mesh if abstract else jax.set_mesh)(self.mesh),
            true_float32(self.config.model.dtype == "float32"),
        ):
            yield

    def check_fits(self, step: jax.stages.Compiled | None = None) -> None:
        if not device_of(self.mesh).shares_host_memory or not (capacity := memory_bytes()):
            return
        needed = len(self.mesh.local_devices) * (bytes_needed(step) if step else self.state_bytes)
        if needed > capacity:
            raise UserError(
                f"This run needs at least {needed / GIB:,.1f} GiB, and the machine has "
                f"{capacity / GIB:.1f}. {MEMORY_ADVICE if step else 'Choose a smaller model.'}"
            )

    def first_states(
        self, random_weights: Callable[[jax.Array], Weights], given: Weights
    ) -> Callable[[], State]:
        """Each device makes only its own part. Weights that are `given` replace the random ones."""
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.state_shapes)

        @functools.partial(jax.jit, out_shardings=shardings)
        def make(seed: jax.Array, given: Weights) -> State:
            key = jax.random.key(seed, impl="threefry2x32")
            return self._state_of(random_weights(key) | given)

        def first_state() -> State:
            of_weights = shardings.weights | shardings.base
            placed = place(given, {name: of_weights[name] for name in given})
            with jax.set_mesh(self.mesh):
                return make(np.uint32(self.config.train.seed), placed)

        return first_state

    def placed_base(self, weights: Weights) -> Weights:
        return place(
            weights, {name: each.sharding for name, each in self.state_shapes.base.items()}
        )

    def _state_of(self, weights: Weights) -> State:
        return initial_state(self.config, self.optimizer, weights, self.base_names)

    def signals(self, step: int, *, seconds: float, stop: int) -> Signals:
        train = self.config.train
        time_used = seconds / (60 * (train.minutes or math.inf))
        values = (step, train.steps or math.inf, time_used, stop, train.seed)
        arrays = (np.full(self.mesh.size, v, t) for v, t in zip(values, _SIGNAL_TYPES, strict=True))
        return Signals(*place(list(arrays), self._each))

    @functools.cached_property
    def _each(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))


def bytes_needed(step: jax.stages.Compiled) -> int:
    """On one device."""
    memory = step.memory_analysis()
    assert memory is not None
    arrays = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    )
    return int(arrays + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes)
