"""A model's whole job as programs of `jax.export`, which run without this package."""

import contextlib
import dataclasses
import functools
import io
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractDevice
from jaxtyping import Array, Bool, Int

from attn_jax.config import Config, MeshConfig
from attn_jax.data.examples.directions import Tags
from attn_jax.data.tokenizers.base import Frame
from attn_jax.decoding import search
from attn_jax.errors import UserError
from attn_jax.inference.generation import Request, output_limit, rules_for
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Cache, Decoder, Tokens, named_weights, with_weights
from attn_jax.parallel import hosts
from attn_jax.parallel.mesh import abstract_mesh
from attn_jax.pretrained.exporting import chosen_task
from attn_jax.pretrained.vocabularies import tokenizer_files
from attn_jax.tasks import Task
from attn_jax.tasks.encoder.contrastive import Contrastive
from attn_jax.tasks.jobs import HasOutputs, Writes

_WIDTHS = (32, 128, 512)
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def files(
    predictor: Predictor, tasks: Mapping[str, Task], name: str | None = None
) -> dict[str, bytes]:
    """A program for each of a few widths, their weights, the tokenizer, and `settings.json`."""
    tokenizer, config = predictor.tokenizer, predictor.config
    task = tasks[chosen_task(config, name)]
    job: Callable[..., Any]
    if isinstance(task, Writes):
        if len(task.data.pairs) > 1:
            raise UserError("A program translates in one direction, and this model has several.")
        request = task.request(tokenizer, sample=False)
        job, inputs = functools.partial(_written, predictor, request), [jnp.int32] * 2
        frame, tags = tokenizer.translation_frame, request.tags
        frame = frame._replace(before=(*frame.before, *tags.source))
        if isinstance(predictor.model, Decoder):
            frame = Frame(tokenizer.before_prompt, (), ())
        settings: dict[str, Any] = {"prefix": request.prefix}
    else:
        job, inputs = functools.partial(_encoded, task), [jnp.int32] * 3
        frame, tags, settings = tokenizer.encoder_frame, Tags(), {"labels": task.settings.labels}
        settings |= _before_embedding(config) if isinstance(task, Contrastive) else {}

    # NumPy's files know no bfloat16.
    arrays = hosts.to_host(named_weights(predictor.model))
    stored = {n: a.view(np.uint16) if a.dtype == jnp.bfloat16 else a for n, a in arrays.items()}

    def program(weights: dict[str, Array], *rows: Array) -> Any:
        weights = {name: weights[name].view(array.dtype) for name, array in arrays.items()}
        return job(with_weights(predictor.model, weights), *rows)

    found, _ = tokenizer_files(
        tokenizer,
        frame,
        typed=config.model.token_types > 1,
        limit=config.model.max_length,
        tags=tags,
    )
    widths = sorted({min(width, config.model.max_length) for width in _WIDTHS})
    (batch,), packed = jax.export.symbolic_shape("batch"), io.BytesIO()
    # Traced as for a CPU, it calls no kernel that only one platform has.
    mesh = abstract_mesh(MeshConfig(), config.model, AbstractDevice("cpu", None, "cpu"), 1)
    for width in widths:
        rows = [jax.ShapeDtypeStruct((batch, width), dtype) for dtype in inputs]
        with (
            jax.sharding.use_abstract_mesh(mesh),
            jax.default_matmul_precision("highest"),
            _without_locations(),
        ):
            exported = jax.export.export(jax.jit(program), platforms=_PLATFORMS)(stored, *rows)
        found[f"program-{width}.stablehlo"] = bytes(exported.serialize())
    np.savez(packed, **stored)
    text = json.dumps({"widths": widths, **settings}, indent=2, ensure_ascii=False)
    return found | {"weights.npz": packed.getvalue(), "settings.json": text.encode()}


def _before_embedding(config: Config) -> dict[str, Any]:
    """The steps of a recipe that come before the tokenizer, and so are the caller's."""
    recipe = config.embed
    if any(recipe.prompts.values()) and not recipe.pool_prompt:
        raise UserError(
            "A program pools every token, and this model leaves its prompts out. Export it with "
            "--format huggingface."
        )
    return {
        "prefix": recipe.prompts.get(recipe.default_prompt or "", ""),
        "prompts": dict(recipe.prompts),
        "lower_case": recipe.lower_case,
        "max_length": recipe.limit(config.model.max_length),
    }


@contextlib.contextmanager
def _without_locations() -> Iterator[None]:
    """JAX would write into the program the path of every source file that it was traced from."""
    key = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, key)
    jax.config.update(key, 0)
    try:
        yield
    finally:
        jax.config.update(key, before)


def _one_by_one(function: Callable[..., Any], *rows: Any) -> Any:
    """`function` gets batches of one row, so that no layer meets a size that is only a symbol."""

    def of_one(*row: Any) -> Any:
        return jax.tree.map(lambda a: a[0], function(*jax.tree.map(lambda a: a[None], row)))

    return jax.vmap(of_one)(*rows)


def _encoded(task: Task, model: Any, ids: Array, mask: Array, types: Array) -> Array:
    def outputs(ids: Array, mask: Array, types: Array) -> Array:
        tokens = Tokens.padded(ids, mask != 0, types=types)
        return task.outputs(model, tokens) if isinstance(task, HasOutputs) else model.encode(tokens)

    return _one_by_one(outputs, ids, mask, types)


def _written(
    predictor: Predictor, request: Request, model: Any, ids: Int[Array, "batch width"], mask: Array
) -> tuple[Int[Array, "batch length"], Int[Array, " batch"]]:
    """The best output's tokens, and their number. Padding follows each text."""
    lengths, width, beams = (mask != 0).sum(axis=1), ids.shape[1], request.strategy.width
    continues = isinstance(model, Decoder)
    room = output_limit(predictor, request.decode, 1 if continues else width)
    rules, last = rules_for(predictor, request), jnp.take_along_axis(ids, lengths[:, None] - 1, 1)

    if continues:
        rules = dataclasses.replace(rules, start=last[..., None])  # type: ignore[arg-type]

    def start(ids: Array, valid: Bool[Array, "1 width"]) -> Cache:
        if continues:
            before_last = valid & jnp.roll(valid, -1, axis=1).at[:, -1].set(False)
            return model.start_from(ids[:, :-1], before_last[:, :-1], room, beams=beams)
        cache = model.start(Tokens.padded(ids, valid), room, beams=beams)
        return cache._replace(steps=cache.steps[None])

    def step(cache: Cache, tokens: Array) -> tuple[Array, Cache]:
        if continues:
            tokens = jnp.where((cache.steps == lengths - 1)[:, None], last, tokens)
        return _one_by_one(model.step, cache, tokens)

    limits = jnp.broadcast_to(
        output_limit(predictor, request.decode, lengths, jnp.minimum), lengths.shape
    )
    places = lengths[:, None] - 1 + jnp.arange(-width, 0)
    prompts = jnp.where(places >= 0, jnp.take_along_axis(ids, places, 1), -1)
    found = search(
        step,
        _one_by_one(start, ids, mask != 0),
        request.strategy,
        rules,
        length=room,
        limits=limits,
        prompts=prompts if continues else None,
    )
    return found.tokens[:, 0], found.lengths[:, 0]
