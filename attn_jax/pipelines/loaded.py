"""A loaded model's parts, which a user may replace or save, and the choice among its tasks."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast

import jax

from attn_jax.errors import UserError
from attn_jax.inspection.ablation import has_heads_off
from attn_jax.models import Decoder, Encoder, named_weights, with_weights
from attn_jax.models.ensemble import Ensemble
from attn_jax.models.low_precision import format_of
from attn_jax.models.weights import weight_axes
from attn_jax.parallel import hosts, weight_shardings
from attn_jax.pipelines.options import given
from attn_jax.pretrained.adapters import Adapters
from attn_jax.pretrained.folder import StoredModel
from attn_jax.pretrained.saving import save_files, save_model
from attn_jax.storage import PathLike
from attn_jax.tasks import Predictor, Task, jobs
from attn_jax.tasks.base import KINDS
from attn_jax.tasks.mixture import Mixture

Job = TypeVar("Job")
_METHODS: dict[str, type] = {
    "generate": jobs.Writes,
    "classify": jobs.Classifies,
    "tag": jobs.Tags,
    "answer": jobs.Answers,
    "fill_mask": jobs.FillsMasks,
}


class LoadedModel:
    """All of a `Pipeline` that reads no text."""

    def __init__(
        self,
        mixture: Mixture,
        predictor: Predictor,
        name: str | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        self._mixture, self._name = mixture, name
        self._adapters, self._as_loaded = (
            adapters,
            jax.tree.leaves(predictor.model) if adapters else [],
        )
        self.model, self.tokenizer, self.config = (
            predictor.model,
            predictor.tokenizer,
            predictor.config,
        )
        self._ready, self._made_from = predictor, self._parts()

    @property
    def predictor(self) -> Predictor:
        """The model on its devices, as a task's methods take it."""
        # Made again when one of the attributes, or a weight inside the model, has been replaced.
        parts = self._parts()
        if len(parts) != len(self._made_from) or any(map(operator.is_not, parts, self._made_from)):
            if not isinstance(self.model, Encoder | Decoder | Ensemble):
                raise UserError(f"model must be a whole model, not a {type(self.model).__name__}.")
            if not isinstance(self.model, Ensemble):
                if self.config.model not in (self._ready.config.model, self.model.config):
                    raise UserError("config.model only describes the model. Replace `model` too.")
                self.config = dataclasses.replace(self.config, model=self.model.config)
            if self.config != self._ready.config:
                self._mixture = Mixture(self.config)
            placed = jax.device_put(self.model, weight_shardings(self.model, self._ready.mesh))
            self._ready = dataclasses.replace(
                self._ready, model=placed, tokenizer=self.tokenizer, config=self.config
            )
            self._made_from = self._parts()
        return self._ready

    @property
    def tasks(self) -> Mapping[str, Task]:
        """Its tasks by name. Their own methods take `predictor`."""
        ensemble = isinstance(self.predictor.model, Ensemble)  # which has no heads
        return {
            n: task for n, task in self._mixture.tasks.items() if task.needs_decoder or not ensemble
        }

    def _parts(self) -> list[Any]:
        return [self.model, self.tokenizer, self.config, *jax.tree.leaves(self.model)]

    def __repr__(self) -> str:
        return f"{type(self).__name__} for {', '.join(self._mixture.tasks)}: {self.model!r}"

    def save(
        self,
        folder: PathLike,
        *,
        format: Literal["attn-jax", "huggingface", "peft", "stablehlo"] = "attn-jax",
        task: str | None = None,
    ) -> None:
        """Writes a new folder that `aj.load` opens, or that Transformers does. A shortlist is not kept.

        A run's adapters are merged into the weights, but "peft" writes them alone. "stablehlo" writes
        the model's whole job as a program that JAX alone runs. Those formats hold one `task`, which
        a model with several must be told.
        """
        if format == "stablehlo":
            from attn_jax.pipelines import stablehlo

            predictor = self._single("be saved")
            files = stablehlo.files(predictor, self.tasks, task)
            hosts.on_first_host(lambda: save_files(files, folder))
            return
        if has_heads_off(self.model):
            raise UserError(
                "Heads are off only in this copy, which no file describes. Save the original."
            )
        if (narrow := format_of(self.model)) != "float32":
            raise UserError(
                f"These weights are rounded to {narrow}, which only stablehlo keeps. Load the model "
                "without weights= to save it, and round it whenever you load it."
            )
        if format == "peft" and any(
            map(operator.is_not, self._as_loaded, jax.tree.leaves(self.model))
        ):
            raise UserError(
                "This model's weights have been replaced, so its adapters no longer describe it."
            )
        weights = hosts.to_host(named_weights(self._single("be saved").model))
        try:
            with_weights(self._mixture.skeleton, weights)
        except UserError as error:
            raise UserError(
                f"This model's config does not describe it, so it could not be opened again. {error}"
            ) from None
        stored = StoredModel(self.config, self.tokenizer, weights)
        hosts.on_first_host(
            lambda: save_model(
                stored, folder, format, KINDS, weight_axes(self.model), self._adapters, task=task
            )
        )

    def _single(self, action: str) -> Predictor:
        if isinstance(self.model, Ensemble):
            raise UserError(f"An ensemble cannot {action}. Load one of its models.")
        return self.predictor

    def _able(self, job: type) -> dict[str, Task]:
        return {name: task for name, task in self.tasks.items() if isinstance(task, job)}

    def _job(
        self,
        job: type[Job],
        action: str,
        options: Mapping[str, Any],
        that: Callable[[Task], bool] = lambda task: True,
    ) -> tuple[Job, Predictor, dict[str, Any]]:
        """The task that does this job, the predictor for it, and the options that are left."""
        rest, able = given(options), {n: task for n, task in self._able(job).items() if that(task)}
        name, too_long = rest.pop("task", None), rest.pop("too_long", None)
        if not able:
            kinds = ", ".join(sorted({task.settings.kind for task in self.tasks.values()}))
            others = [method for method, other in _METHODS.items() if self._able(other)]
            others += ["predict"] * any(map(jobs.predicts, self.tasks.values()))
            others += ["embed"] * (not isinstance(self.model, Ensemble | Decoder))
            raise UserError(
                f"This model cannot {action}: its task is {kinds}. It can {', '.join(others)}."
            )
        if name not in able and (name is not None or len(able) > 1):
            raise UserError(f"Choose a task, with --task or task=: {', '.join(able)}.")
        task = able[name or next(iter(able))]
        told = too_long == "cut"
        predictor = dataclasses.replace(self.predictor, cuts=told or task.cuts, told_to_cut=told)
        return cast(Job, task), predictor, rest

    def _encoder(self, action: str, options: Mapping[str, Any]) -> Predictor:
        """For a job of the encoder, which all tasks share."""
        name, tasks = given(options).get("task"), self.tasks
        if name not in (None, *tasks):
            raise UserError(f"This model has no task {name!r}. Choose from: {', '.join(tasks)}.")
        trained_so = all(task.cuts for own, task in tasks.items() if name in (None, own))
        cuts = options.get("too_long") == "cut" or trained_so
        return dataclasses.replace(self._single(action), cuts=cuts)
