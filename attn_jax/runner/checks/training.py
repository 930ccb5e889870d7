"""Checks of a small run on all devices: its steps, its checkpoint and its decoding."""

import contextlib
import functools
import itertools
import tempfile
import time
import uuid
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from attn_jax import decoding, ops
from attn_jax.config import MeshConfig, load_config
from attn_jax.config.schema import replace_keys
from attn_jax.data import Tokenizer
from attn_jax.models import Tokens, Transformer, named_weights
from attn_jax.ops.device import current_device, device_of
from attn_jax.parallel import hosts, make_mesh
from attn_jax.parallel.mesh import count_islands, count_slices, possible_shapes
from attn_jax.parallel.rules import WORTH_SHARING
from attn_jax.planning.chips import CHIPS
from attn_jax.planning.estimating import estimate
from attn_jax.runner.checks import Failure, compare
from attn_jax.runner.run import make_program
from attn_jax.storage import PathLike, as_path, write_whole
from attn_jax.tasks.mixture import Mixture
from attn_jax.training import checkpoints
from attn_jax.training.ledger import Ledger
from attn_jax.training.program import Program
from attn_jax.training.step import State

_STEPS, _BEAM, _LENGTH = 3, 3, 12
# Dropout is on: it is the same on every mesh.
_SETTINGS = (
    *("model.encoder_layers=1", "model.decoder_layers=1", "model.d_model=128", "model.heads=2"),
    *("model.dropout=0.1", "model.dtype=float32", "tokenizer.kind=char"),
    *("data.train=val", "data.test=none", "train.validate_every=0", f"train.steps={_STEPS}"),
    *("optimizer.learning_rate=0.001", "optimizer.epsilon=1e-6"),
)
_TIMED_TOKENS, _TIMED_STEPS = 8192, 10  # on each device
_TIMED_MODEL = {"encoder_layers": 2, "decoder_layers": 2, "d_model": 512, "d_ff": 2048, "heads": 8}
_TIMED_MODEL |= {"vocab_size": 37000}


class Trained(NamedTuple):
    program: Program
    state: State
    numbers: np.ndarray
    """Each step's loss and gradient norm."""
    backends: list[str]
    step: jax.stages.Compiled
    seconds: float
    """Of the fastest step."""


class SmallRun:
    """Whatever is trained once serves several checks."""

    def __init__(self) -> None:
        # On an accelerator, rows are long enough for its fused attention.
        length, rows = 512 if current_device().attention_kernel else 128, max(4, jax.device_count())
        sizes = f"data.row_length={length}", f"train.batch_tokens={length * rows}"
        # Only large weights have their update split.
        large = [f"model.d_ff={WORTH_SHARING // 128}"] * current_device().splits_update
        self._mixture = Mixture(load_config("demo", *_SETTINGS, *sizes, *large))
        self._trained = functools.cache(self._train)

    @functools.cached_property
    def meshes(self) -> dict[str, Mesh]:
        """All devices on `data`, and split in every way that they can be."""
        model, devices = self._mixture.config.model, jax.devices()
        shapes = possible_shapes(len(devices), count_slices(devices), model)
        _, fsdp, tensor = max(shapes, key=lambda s: (s[1] > 1, s[2] > 1, s[0] > 1))
        configs = {"data": MeshConfig(), "sharded": MeshConfig(fsdp=fsdp, tensor=tensor)}
        names = list(configs)[: 1 + (len(devices) > 1)]
        return {name: make_mesh(configs[name], model) for name in names}

    def steps(self, name: str, dtype: str) -> str:
        model, mesh = self._mixture.config.model, self.meshes[name]
        alone = make_mesh(MeshConfig(), model, devices=jax.local_devices()[:1])
        ours, expected = (
            self._trained(mesh, dtype, "auto"),
            self._trained(alone, "float32", "reference"),
        )
        error = max(
            compare(a, b, 1e-3 if dtype == "float32" else 5e-2, what)
            for a, b, what in zip(
                ours.numbers.T, expected.numbers.T, ("loss", "gradient"), strict=True
            )
        )
        shape = " × ".join(f"{size} {axis}" for axis, size in mesh.shape.items())
        return f"{shape}, {' and '.join(ours.backends)} attention: within {error:.0e} of one device"

    def checkpoint(self, out: PathLike | None) -> str:
        """Saved from one mesh, and restored into another."""
        if out is None and jax.process_count() > 1:
            raise Failure("not tried. Give --out, a folder that all hosts see.")
        names = list(self.meshes)
        saved, other = (self._trained(self.meshes[names[i]], "float32", "auto") for i in (-1, 0))
        name = hosts.from_every_host(f".check-{uuid.uuid4().hex[:8]}")[0]
        folder = as_path(tempfile.gettempdir() if out is None else out) / name
        try:
            hosts.on_first_host(lambda: write_whole(folder / "first", b""))
            if not all(hosts.from_every_host((folder / "first").exists())):
                raise Failure(f"not all hosts see {out}. Name a bucket or a shared disk.")
            with contextlib.closing(
                checkpoints.CheckpointWriter(folder / "steps", Ledger())
            ) as writer:
                writer.save(saved.state, Ledger(step=_STEPS))
            restored = checkpoints.read_state(folder / "steps", _STEPS, other.program.state_shapes)
            before, after = (named_weights(hosts.to_host(s)) for s in (saved.state, restored))
        finally:
            hosts.on_first_host(lambda: folder.exists() and folder.rmtree())
        if changed := [name for name in before if not np.array_equal(before[name], after[name])]:
            raise Failure(f"{len(changed)} arrays came back changed, such as {changed[0]}")
        return f"{len(before)} arrays came back bit for bit from {out or 'a temporary folder'}"

    def decoding(self) -> str:
        mesh = list(self.meshes.values())[-1]
        weights = self._trained(mesh, "float32", "auto").state.weights
        predictor = self._prepared.predictor(weights, self._tokenizer, mesh)
        ids = np.random.default_rng(0).integers(5, self._tokenizer.size, (8, 16), np.int32)
        valid = np.arange(16) < np.arange(9, 17)[:, None]
        cached, plain = predictor.call(_scores_both_ways, ids, valid, end=self._tokenizer.end)
        error = compare(cached, plain, 1e-4, "the scores of a beam search")
        return f"beam search with the cache is within {error:.0e} of the model without it"

    def step_time(self) -> str:
        """On a known chip, of `base` with two layers a side. A slow step is no failure."""
        mesh, mixture = self.meshes["data"], self._prepared
        if device_of(mesh).kind not in CHIPS:
            trained = self._trained(mesh, "float32", "auto")
        else:
            tokens = _TIMED_TOKENS * mesh.size
            config = replace_keys(mixture.config, "train", batch_tokens=tokens)
            mixture = Mixture(config, like=mixture).with_model(dtype="auto", **_TIMED_MODEL)
            trained = _train(mixture, mesh, _TIMED_STEPS)
        measured = f"{1000 * trained.seconds:.1f} ms measured"
        found = estimate(trained.program, trained.step, count_islands(jax.devices()))
        if found is None:
            return f"{measured}; no estimate, since this device's rates are not known"
        return f"{measured}, {1000 * found.seconds:.1f} ms estimated, for base with 2 + 2 layers"

    def precisions(self) -> list[str]:
        """Those that `model.dtype=auto` and float32 give here."""
        return sorted({"float32", current_device().activations}, reverse=True)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return self._mixture.make_tokenizer()

    @functools.cached_property
    def _prepared(self) -> Mixture:
        return self._mixture.prepared(self._tokenizer)

    def _train(self, mesh: Mesh, dtype: Any, backend: Any) -> Trained:
        return _train(self._prepared.with_model(dtype=dtype, backend=backend), mesh, _STEPS)


def _train(mixture: Mixture, mesh: Mesh, steps: int) -> Trained:
    program, numbers, seconds = make_program(mixture, mesh), [], []
    step, backends = program.compiled, program.lowered[1]
    state = program.first_states(mixture.random_weights, {})()
    with contextlib.closing(mixture.feed(mesh).batches(1)) as batches:
        for number, batch in enumerate(list(itertools.islice(batches, steps)), 1):
            signals, start = program.signals(number, seconds=0, stop=0), time.perf_counter()
            state, report = jax.block_until_ready(step(state, batch, signals))
            seconds.append(time.perf_counter() - start)
            report = jax.device_get(report)
            ((total, weight),) = report.losses.values()
            numbers.append([total / weight, report.gradient_norm])
    return Trained(program, state, np.array(numbers), backends, step, min(seconds))


def _scores_both_ways(model: Transformer, ids: Any, valid: Any, *, end: int) -> tuple[Any, Any]:
    source, rules = Tokens.padded(ids, valid), decoding.Rules(start=0, end=end, min_length=_LENGTH)
    cache = model.start(source, _LENGTH, beams=_BEAM)
    found = decoding.search(model.step, cache, decoding.Beam(_BEAM, alpha=0), rules, length=_LENGTH)
    written = found.tokens[:, 0]
    inputs = jax.numpy.pad(written[:, :-1], [(0, 0), (1, 0)])
    losses = ops.cross_entropy(model(source, Tokens.padded(inputs)), written)
    return found.scores[:, 0], -losses.sum(axis=1)
