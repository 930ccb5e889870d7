"""Opens a model from wherever it is."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Literal

import jax
from etils import epath
from jax.sharding import Mesh

from attn_jax import notices
from attn_jax.config import Config, LoraConfig, MeshConfig, ModelConfig
from attn_jax.config.schema import replace_keys
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.data.tokenizers.base import start_token
from attn_jax.errors import UserError, suggestion
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Transformer, lora, named_weights, with_weights
from attn_jax.models.ensemble import Ensemble
from attn_jax.models.low_precision import narrowed
from attn_jax.models.parts import activation_dtype
from attn_jax.models.weights import Weights
from attn_jax.ops.device import device_of
from attn_jax.parallel import hosts, machine, make_mesh, weight_shardings
from attn_jax.parallel.rules import described, place
from attn_jax.pipelines import own_code
from attn_jax.pipelines.own_data import with_own_data
from attn_jax.pipelines.pictures import model_name
from attn_jax.pipelines.pipeline import Pipeline
from attn_jax.pretrained import folder as model_folder
from attn_jax.pretrained import sources
from attn_jax.pretrained.adapters import BASE_WEIGHTS, Adapters, Base
from attn_jax.storage import PathLike, as_path
from attn_jax.tasks.base import KINDS
from attn_jax.tasks.mixture import Mixture

Choice = Literal["best", "last"] | int
_FORMATS = ("float32", "bfloat16", "int8")


def load(
    name: PathLike | Sequence[PathLike],
    *,
    checkpoint: Choice | None = None,
    average: int | None = None,
    mesh: MeshConfig | None = None,
    dtype: Literal["auto", "float32", "bfloat16"] | None = None,
    weights: Literal["float32", "bfloat16", "int8"] | None = None,
) -> Pipeline:
    """A run folder, an exported folder, or a Hugging Face name or folder.

    A run's adapters are merged into its base model. A list of translation models that share a
    vocabulary gives their ensemble. It searches as the first one does.

    Args:
        checkpoint: Of a run: "best", "last" or a step. By default a finished run gives its final
            model, and an unfinished one its best so far.
        average: Of a run: the mean of its last checkpoints, of which it keeps `train.average`.
        mesh: How to arrange the devices; by default each has the whole model.
        dtype: Of the activations, in place of the model's own setting.
        weights: What to round the matrices to, for a half or a quarter of the memory, and for speed.
    """
    if weights not in (None, *_FORMATS):
        raise UserError(f"weights cannot be {weights!r}. {suggestion(str(weights), _FORMATS)}")
    if not isinstance(name, str | os.PathLike):
        options: dict[str, Any] = {"checkpoint": checkpoint, "average": average, "mesh": mesh}
        return _ensemble(
            [(each, load(each, dtype=dtype, weights=weights, **options)) for each in name]
        )
    return _load(name, checkpoint, average, mesh, dtype, weights)


def load_init(name: PathLike) -> Pipeline:
    """For a run to start from, which has no use for a head that we cannot run."""
    return _load(name, to_train=True)


def _load(
    name: PathLike,
    checkpoint: Choice | None = None,
    average: int | None = None,
    mesh: MeshConfig | None = None,
    dtype: Literal["auto", "float32", "bfloat16"] | None = None,
    weights: Literal["float32", "bfloat16", "int8"] | None = None,
    *,
    to_train: bool = False,
) -> Pipeline:
    folder, chosen = as_path(name), checkpoint is not None or average is not None
    ours = (folder / model_folder.CONFIG).exists()
    is_run = ours and model_folder.is_run(folder)
    if chosen and not is_run:
        raise UserError(f"{name} is not a run folder, so it has no checkpoints to choose from.")
    arrays: Weights | None = None
    if not ours:
        config, tokenizer, arrays = _foreign(name, to_train)
    elif is_run and (chosen or not (folder / model_folder.WEIGHTS).exists()):
        config, tokenizer = model_folder.read_config(folder), load_tokenizer(folder)
    else:
        config, tokenizer, arrays = model_folder.read_model(folder)

    config = with_own_data(folder, config) if is_run else config
    model = dataclasses.replace(config.model, dtype=dtype or config.model.dtype)
    if model.vocab_size is None or not tokenizer.fits(model.vocab_size):
        raise UserError(f"{name} is damaged: its tokenizer has more tokens than model.vocab_size.")
    mixture = Mixture(dataclasses.replace(config, model=model))
    own_code.check(folder, mixture)
    devices = make_mesh(mesh or MeshConfig(), model)
    if device_of(devices).rounds_float32:
        notices.say(
            f"{name} runs on {machine.describe_devices()} in {precision_on(devices, model)}. "
            "--dtype or dtype= chooses: bfloat16 is faster, and float32 gives a CPU's results."
        )
    shapes = named_weights(mixture.skeleton)
    shardings = named_weights(weight_shardings(mixture.skeleton, devices))
    base = base_weights(folder, config) if config.lora.rank else {}
    if arrays is None:
        from attn_jax.training import recovery  # Orbax is slow to import, and most loads skip it

        own = {k: v for k, v in described(shapes, shardings).items() if k not in base}
        arrays = recovery.chosen_weights(folder, own, checkpoint, average)
    for key in arrays.keys() & shapes.keys():
        if (shapes[key].shape, arrays[key].shape) == ((), (1,)):  # as format 1 stored those
            arrays[key] = arrays[key].reshape(())
    try:
        with_weights(mixture.skeleton, base | arrays)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    adapters = None
    if config.lora.rank:
        adapters = Adapters(config.lora, Base.read(folder).on_the_hub, hosts.to_host(arrays))
        arrays = lora.merged(base | adapters.trained, config.lora.scale)
        mixture = Mixture(dataclasses.replace(mixture.config, lora=LoraConfig()))
    if weights in ("bfloat16", "int8"):
        # On the host, so that no device need have room for float32.
        narrow = narrowed(with_weights(mixture.skeleton, hosts.to_host(arrays)), weights)
        placed = place(narrow, weight_shardings(narrow, devices))
        if weights not in device_of(devices).narrow_products:
            notices.say(
                f"This processor cannot multiply in {weights}, so that saves memory and no time."
            )
        return Pipeline(
            mixture,
            Predictor(placed, tokenizer, mixture.config, devices),
            model_name(name, checkpoint, average),
        )
    on_host = {key: each for key, each in arrays.items() if not isinstance(each, jax.Array)}
    arrays |= place(on_host, {key: shardings[key] for key in on_host})
    predictor = mixture.predictor(arrays, tokenizer, devices)
    return Pipeline(mixture, predictor, model_name(name, checkpoint, average), adapters)


def base_weights(run: epath.Path, config: Config) -> Weights:
    """Those under a run's adapters, if they are still the same."""
    base = Base.read(run)
    if (kept := run / BASE_WEIGHTS).exists():
        if (weights := base.weights_among(model_folder.read_tensors(kept))) is None:
            raise UserError(
                f"{kept} is damaged. Restore it, or delete it if {config.init} is unchanged."
            )
        return weights
    cure = (
        f"Set init, in {run / model_folder.CONFIG} or on the command that resumes it, to that model "
        "as it was: a folder, or NAME@REVISION."
    )
    try:
        parent = load_init(base.place(str(config.init)))
    except UserError as error:
        raise UserError(
            f"{run} holds only adapters, and needs its base model. {error} {cure}"
        ) from None
    if (weights := base.weights_among(hosts.to_host(named_weights(parent.model)))) is None:
        raise UserError(
            f"The weights of {config.init} are not those that {run} trained its adapters on: the base "
            f"model has changed. {cure}"
        )
    return weights


def precision_on(mesh: Mesh, model: ModelConfig) -> str:
    with jax.set_mesh(mesh):
        return str(activation_dtype(model))


def _ensemble(members: Sequence[tuple[PathLike, Pipeline]]) -> Pipeline:
    if not members:
        raise UserError("Name at least one model.")
    first_name, first = members[0]
    if len(members) == 1:
        return first

    def conventions(model: Pipeline) -> dict[str, object]:
        return {
            "vocabulary": model.tokenizer.ids,
            "decode.start_token": start_token(model.config.decode, model.tokenizer),
            "data.prefix": model.config.data.prefix,
            "data.pairs": sorted(model.config.data.pairs),
        }

    for name, member in members:
        if not isinstance(member.model, Transformer):
            raise UserError(f"{name} does not translate, so it cannot be in an ensemble.")
        for what, value in conventions(member).items():
            if value != conventions(first)[what]:
                cure = f" Train it with tokenizer.path={first_name}." * (what == "vocabulary")
                raise UserError(
                    f"{name} has another {what} than {first_name}, and an ensemble has one.{cure}"
                )
    shared = {
        key: min(getattr(member.config.model, key) for _, member in members)
        for key in ("max_length", "vocab_size")
    }
    predictor = dataclasses.replace(
        first.predictor,
        model=Ensemble([member.model for _, member in members]),
        config=replace_keys(first.config, "model", **shared),
    )
    return Pipeline(Mixture(predictor.config), predictor)


def shape_of(name: PathLike) -> Config:
    """The config of anything that `load` opens, without reading its weights."""
    from attn_jax.pretrained import importing

    if (as_path(name) / model_folder.CONFIG).exists():
        return model_folder.read_config(as_path(name))
    return importing.read_shape(sources.open_source(name))


def _foreign(name: PathLike, to_train: bool) -> model_folder.StoredModel:
    from attn_jax.pretrained import importing

    return importing.read_model(
        sources.open_source(name), KINDS, lambda config: Mixture(config).skeleton, to_train=to_train
    )
