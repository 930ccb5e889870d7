"""A run's `code/`: what the user's parts and tasks computed when it began, and their source."""

import contextlib
import dataclasses
import inspect
import json
from typing import Any

import jax
import numpy as np
from etils import epath

from attn_jax.auditing import behaviour
from attn_jax.auditing.behaviour import Behaviour
from attn_jax.auditing.checks import stacks_of
from attn_jax.config import LoraConfig, ModelConfig
from attn_jax.config.schema import filled_in
from attn_jax.errors import UserError
from attn_jax.models import named_weights, probing, with_weights
from attn_jax.models.parts import is_built_in, is_replaceable, own_parts, parts_of
from attn_jax.models.weights import trained_names
from attn_jax.storage import write_whole
from attn_jax.tasks.mixture import Mixture

FOLDER, _PROBE = "code", "probe.json"
_LONGEST = 1024  # tokens
_SIZES = ("encoder_layers", "decoder_layers", "d_model", "d_ff", "d_k", "d_v")


class CodeChanged(UserError):
    pass


def own_classes(mixture: Mixture) -> list[type]:
    kinds = [type(task) for task in mixture.tasks.values()]
    return [*own_parts(mixture.config.model).values(), *(k for k in kinds if not is_built_in(k))]


def write(run: epath.Path, mixture: Mixture, *, unless_stored: bool = False) -> None:
    """Of a prepared mixture. A start that never reached a checkpoint may have left another's."""
    if (run / FOLDER / _PROBE).exists():  # without which such a folder is the user's
        if unless_stored:
            return
        (run / FOLDER).rmtree()
    model = mixture.config.model
    if not (classes := own_classes(mixture)):
        if any(map(is_replaceable, parts_of(model).values())):
            write_whole(
                run / FOLDER / _PROBE,
                json.dumps({"own_parts": [], "setup": {}, "found": {}}).encode(),
            )
        return
    for each in classes:
        # A script or a notebook holds much else, so of that only the definition itself is kept.
        defined = getattr(each, "function", each)
        whole = each.__module__ != "__main__"
        with contextlib.suppress(OSError, TypeError):
            source = inspect.getsource(inspect.getmodule(each) or defined if whole else defined)
            name = (
                each.__module__.rpartition(".")[2].removesuffix("_of_the_user")
                if whole
                else each.__name__
            )
            if not (copy := run / FOLDER / f"{name.replace('/', '-')}.py").exists():
                write_whole(copy, source.encode())
    setup = _setup(mixture)
    stored = {"own_parts": list(own_parts(model)), "setup": setup, "found": _probe(mixture, setup)}
    write_whole(run / FOLDER / _PROBE, json.dumps(stored).encode())


def check(run: epath.Path, mixture: Mixture) -> None:
    """Raises if the code of today computes anything else. Runs of format 1 hold nothing to compare."""
    if not (run / FOLDER / _PROBE).exists():
        return
    try:
        stored = json.loads((run / FOLDER / _PROBE).read_bytes())
        setup, before = stored["setup"], stored["found"]
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{run / FOLDER / _PROBE} is damaged. Restore it, or delete its folder."
        ) from None
    _check_whose(run, mixture.config.model, stored.get("own_parts"))
    if not (setup and own_classes(mixture)):
        return
    for key, depth in _sizes(mixture.config.model).items():
        if key.endswith("layers"):  # an edit may have begun to tell deeper layers apart
            setup["sizes"][key] = max(depth, setup["sizes"].get(key, 0))
    for what, now in _probe(mixture, setup).items():
        if what in before and (name := behaviour.first_difference(before[what], now)):
            raise CodeChanged(
                f"The code of {what} computes something else than when {run} was trained, first in "
                f"{name}. Go back to that code, of which {run / FOLDER} has a copy if it could be "
                "read, or train in a new folder. To use this run with the new code all the same, "
                f"delete {run / FOLDER}."
            )


def _check_whose(run: epath.Path, model: ModelConfig, were_own: list[str] | None) -> None:
    """A user's part may take the name of one of ours, and must not be taken for it."""
    for name, part in parts_of(model).items():
        if were_own is None or is_built_in(part) != (name in were_own):
            continue
        raise CodeChanged(
            f"{run} was trained with your own {name}. Import its code, of which {run / FOLDER} has "
            "a copy if it could be read: in a command, with --import FILE."
            if is_built_in(part)
            else f"{run} was trained with the built-in {name}, which your own part has replaced. "
            "Give yours another name."
        )


def _setup(mixture: Mixture) -> dict[str, Any]:
    """The probe's sizes are stored, so that it stays the same however we come to choose them."""
    forms = dict[str, Any]()
    for name, task in mixture.tasks.items():
        with contextlib.suppress(TypeError):
            forms |= {} if is_built_in(type(task)) else {name: behaviour.outline(task.blank())}
    length = max(16, min(_LONGEST, *(task.data.row_length for task in mixture.tasks.values())))
    return {"sizes": _sizes(mixture.config.model), "length": length, "batches": forms}


def _sizes(model: ModelConfig) -> dict[str, int]:
    smalls = probing.outside_any_trace(
        lambda: [probing.small_config(model, decoder=d, cross=c) for d, c in stacks_of(model)]
    )
    sizes = {key: max(getattr(small, key) or 0 for small in smalls) for key in _SIZES}
    return {key: size for key, size in sizes.items() if size}


def _probe(mixture: Mixture, setup: dict[str, Any]) -> dict[str, Behaviour]:
    small = dataclasses.replace(probing.plain(mixture.config.model), **setup["sizes"])

    def work() -> dict[str, Behaviour]:
        found = dict[str, Behaviour]()
        if parts := " and ".join(own_parts(small)):
            each = (behaviour.of_stack(small, *kind, setup["length"]) for kind in stacks_of(small))
            found[parts] = {name: numbers for stack in each for name, numbers in stack.items()}
        for name, task in mixture.tasks.items():
            if is_built_in(type(task)):
                continue
            if name in setup["batches"]:
                found |= _of_task(mixture, name, small, setup["batches"][name])
            if mixture.fingerprints:  # it is prepared
                arrays = enumerate(jax.tree.leaves(task.batch(np.arange(2))))
                rows = {f"array {number} of its first batch": array for number, array in arrays}
                found[f"the rows of the task {name}"] = behaviour.summarised(rows, {})
        return found

    return probing.outside_any_trace(work)


def _of_task(mixture: Mixture, name: str, small: ModelConfig, form: Any) -> dict[str, Behaviour]:
    """A model is loaded without `prepare`, so that is tried first."""
    config = filled_in(mixture.config, model=small, lora=LoraConfig())
    tried = {f"the task {name}": Mixture(config)}
    if mixture.fingerprints:
        tried[f"the prepared task {name}"] = Mixture(config, like=mixture)
    for what, own in tried.items():
        with contextlib.suppress(Exception):  # it needs its data, or real rows
            return {what: _losses(own, name, behaviour.made_up(form, np.random.RandomState(0)))}
    return {}


def _losses(mixture: Mixture, name: str, batch: Any) -> Behaviour:
    key = jax.random.key(0, impl="threefry2x32")
    model = probing.moved(jax.jit(mixture.build_model)(key))
    weights = named_weights(model)

    def total(trained: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        losses = mixture.tasks[name].losses(with_weights(model, weights | trained), batch, key)
        values = {
            f"the loss {n}": jax.numpy.stack(list(map(jax.numpy.float32, each)))
            for n, each in losses.items()
        }
        return sum(each[0] for each in values.values()), values

    trained = {each: weights[each] for each in trained_names(model)}
    gradients, values = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(trained))
    return behaviour.summarised(values, gradients)
