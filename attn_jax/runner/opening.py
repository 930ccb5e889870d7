"""Opens a run folder: records a new run in it, or checks that the one there may go on."""

import functools

from etils import epath
from jax.sharding import Mesh

from attn_jax import notices
from attn_jax.config import Config
from attn_jax.config.schema import filled_in
from attn_jax.data import Tokenizer
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.errors import UserError
from attn_jax.models.weights import Weights
from attn_jax.parallel import hosts, make_mesh
from attn_jax.pipelines import Pipeline, own_code
from attn_jax.pipelines.loading import base_weights, load_init
from attn_jax.pretrained import folder as model_folder
from attn_jax.pretrained.adapters import keep_base
from attn_jax.runner import auditing, record, unread, warm_start
from attn_jax.tasks.mixture import Mixture


def check_has_length(config: Config) -> None:
    if not config.train.lengths:
        raise UserError(
            "The run has no length. Set train.steps, train.epochs, train.minutes, train.tokens or "
            "train.flops."
        )


def prepare_data(config: Config) -> None:
    """Fills the caches that a run of `config` would, and meets the same mistakes in its data."""
    parent = load_init(config.init) if config.init else None
    mixture = Mixture(config if parent is None else warm_start.inherit(config, parent.config))
    unread.check_keys(mixture.config)
    mixture.prepared(mixture.make_tokenizer() if parent is None else parent.tokenizer)


def begin(
    config: Config, folder: epath.Path, parent: Pipeline | None
) -> tuple[Mixture, Tokenizer, Mesh]:
    mixture = Mixture(config if parent is None else warm_start.inherit(config, parent.config))
    unread.check_keys(mixture.config)
    mesh = make_mesh(config.mesh, mixture.config.model)
    hosts.on_every_host(lambda: auditing.check_parts(mixture))

    init = None if parent is None else warm_start.checksum_of(parent)

    def lead() -> Mixture:
        tokenizer = mixture.make_tokenizer() if parent is None else parent.tokenizer
        ready = mixture.prepared(tokenizer)
        record.write(folder, ready.config, tokenizer, ready.fingerprints, init)
        own_code.write(folder, ready)
        return ready

    # The others wait, so that all have one vocabulary, and find the cache filled if they share it.
    first, tokenizer = hosts.on_first_host(lead), load_tokenizer(folder)
    return (
        hosts.on_every_host(lambda: first or _prepared_as_recorded(mixture, tokenizer, folder)),
        tokenizer,
        mesh,
    )


def _prepared_as_recorded(mixture: Mixture, tokenizer: Tokenizer, folder: epath.Path) -> Mixture:
    ready = mixture.prepared(tokenizer)
    record.check_data(folder, ready.fingerprints)
    return ready


def resume(config: Config, folder: epath.Path) -> tuple[Mixture, Tokenizer, Mesh]:
    stored, tokenizer = model_folder.read_config(folder), load_tokenizer(folder)
    record.check_preset(folder, config)
    resumed = record.resumed(config, stored)
    try:
        mesh = make_mesh(resumed.mesh, resumed.model)
    except UserError:  # the run's own mesh was for other devices
        resumed = filled_in(resumed, mesh=config.mesh)
        mesh = make_mesh(resumed.mesh, resumed.model)
    mixture = Mixture(resumed)
    check_has_length(resumed)
    record.changes(stored, mixture.config, folder)
    mixture = hosts.on_every_host(functools.partial(mixture.prepared, tokenizer))
    record.changes(stored, mixture.config, folder, prepared=True)
    hosts.on_every_host(lambda: record.check_data(folder, mixture.fingerprints))
    hosts.on_every_host(lambda: own_code.check(folder, mixture))
    hosts.on_every_host(lambda: auditing.check_parts(mixture))
    hosts.on_first_host(lambda: own_code.write(folder, mixture, unless_stored=True))
    return mixture, tokenizer, mesh


def given_weights(
    mixture: Mixture,
    tokenizer: Tokenizer,
    folder: epath.Path,
    parent: Pipeline | None,
    *,
    resumed: bool,
) -> Weights:
    """The weights that come neither from a checkpoint nor from chance."""
    config = mixture.config
    if resumed:
        given = base_weights(folder, config) if config.lora.rank else {}
        mixture.inherited = frozenset(given)
    else:
        given = warm_start.first_weights(mixture, tokenizer, parent)
        if config.lora.rank and parent:
            mixture.inherited = frozenset(sources := warm_start.sources_in(parent, mixture))
            hosts.on_first_host(lambda: keep_base(folder, str(config.init), sources, given))
    return given


def record_changes(folder: epath.Path, stored: Config, config: Config) -> None:
    if changes := record.changes(stored, config, folder, prepared=True):
        notices.say(f"Changed: {'; '.join(changes.values())}.")
    hosts.on_first_host(lambda: record.update(folder, config))
