"""A pretraining run: vocabulary, token store, training and export."""

import functools
import logging

from bertpre.config.resolve import Data
from bertpre.config.resolved import Pretraining
from bertpre.dataset.batches import Batches, evaluation_batches, log_frequencies
from bertpre.dataset.store import Store
from bertpre.errors import UserError
from bertpre.model import initialization, word_matching
from bertpre.model.cooccurrence import add_cooccurrence
from bertpre.model.layers import weight_shapes
from bertpre.model.loading import continued_weights
from bertpre.model.pretraining import PretrainingModel
from bertpre.pipeline import data, exporting, training, vocabulary
from bertpre.pipeline.plan import Plan
from bertpre.pretrained.bert import Weights
from bertpre.run.checkpoints import State
from bertpre.run.folder import Result
from bertpre.run.manifests import PretrainingManifest
from bertpre.tasks.pretraining import PretrainingTask
from bertpre.training.devices import Devices
from bertpre.training.update import GradientTransform, freezing, unchanged
from bertpre.vocab.files import read_tokenizer, vocabulary_hash
from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def pretrain(plan: Plan[Pretraining]) -> Result:
    """The whole job. Of several workers, the chief alone writes."""
    with training.on_devices(plan) as devices:
        store = None
        if devices.is_chief:
            store = data.ensure_store(plan, vocabulary.ensure_vocabulary(plan))
        run, last = plan.run, _train(plan, devices, store)
        export = exporting.export_when_done(run, run.checkpoint()) if devices.is_chief else None
        return Result(run.path, export, last.step, last.evaluation)


def train(plan: Plan[Pretraining]) -> Result:
    """The `train` command."""
    if not plan.run.exists:
        raise UserError(
            f"{plan.run} is not a run. Use `bertpre pretrain`, or `bertpre prepare` first."
        )
    with training.on_devices(plan) as devices:
        vocabulary.check_vocabulary_settings(plan)
        store = data.open_checked_store(plan.run)
        data.warn_if_text_changed(plan.config.corpus, store)
        state = _train(plan, devices, store)
    return Result(plan.run.path, None, state.step, state.evaluation)


def _train(plan: Plan[Pretraining], devices: Devices, store: Store | None) -> State:
    """Returns the state after the last step."""
    run, checkpoint = plan.run, training.checkpoint_to_resume(plan.run, devices)
    store, tokenizer = store or data.open_checked_store(run), read_tokenizer(run.vocab)
    before = checkpoint.manifest if checkpoint else None
    if isinstance(before, PretrainingManifest) and before.store != store.record["files"]:
        raise UserError(
            f"{run} was trained on other data than {run.data}. Put that store back, or use a new "
            f"--output_dir with --init_checkpoint={run}."
        )
    config = plan.resolve(Data(len(tokenizer), len(store.train.tokens)), devices.hardware())
    batches = Batches(store.train, tokenizer, config.examples, config.training.random_seed)
    steps_in_epoch = batches.epochs.rows_in_epoch / config.training.train_batch_size
    if checkpoint and training.is_finished(checkpoint, config, steps_in_epoch):
        training.say_finished(checkpoint.state)
        if devices.is_chief:
            training.complete_folder(run, config)
        return run.checkpoint("last").state

    data.announce_store(store, tokenizer, config.examples.objective)
    task = _make_task(config, devices, store, tokenizer, batches)
    max_length = before.max_length if before else config.examples.max_seq_length
    task.is_new = not (before or plan.start)
    initial = functools.partial(_new_weights, weight_shapes(task.model), config, store)
    if plan.start and not before:
        seed, positions = config.training.random_seed, config.model.max_position_embeddings
        initial = functools.partial(continued_weights, task.model, plan.start, tokenizer, seed)
        max_length = min(max(max_length, plan.start.max_length), positions)
    manifest = PretrainingManifest(
        settings=config.settings.as_dict(),
        model=config.model,
        max_length=max_length,
        vocabulary=vocabulary_hash(run.vocab),
        dropout_by_sequence=not before or before.dropout_by_sequence,
        text=store.record["made_from"],
        store=store.record["files"],
    )
    transform: GradientTransform = unchanged
    if _matches_words(config):
        transform = freezing(word_matching.frozen_units(config.model), word_matching.FROZEN_STEPS)
    training.train(task, config, devices, run, manifest, checkpoint or initial, transform)
    return run.checkpoint("last").state


def _make_task(
    config: Pretraining, devices: Devices, store: Store, tokenizer: Tokenizer, batches: Batches
) -> PretrainingTask:
    examples, optimization = config.examples, config.optimization
    log.info(
        "A BERT of %s parameters; batches of %d x %d; %s with a learning rate of %.2g; dropout %g",
        f"{config.model.parameters:,}", config.training.train_batch_size, examples.max_seq_length,
        optimization.optimizer, optimization.learning_rate, config.model.hidden_dropout_prob,
    )  # fmt: skip
    devices.keep(config.training.replicas)
    with devices.strategy.scope():
        model = PretrainingModel(config.model, devices.policy)
    text = store.heldout if len(store.heldout.tokens) else store.train
    heldout = evaluation_batches(text, tokenizer, examples.objective, examples.max_seq_length)
    return PretrainingTask(
        model, batches, heldout, log_frequencies(store.counts), config.training,
        examples.nsp_loss_weight, examples.softmax_samples,
    )  # fmt: skip


def _matches_words(config: Pretraining) -> bool:
    is_new = config.recipe == "fast" and not config.init_checkpoint
    is_wanted = config.word_matching and config.examples.objective == "mlm_nsp"
    return is_new and is_wanted and word_matching.fits(config.model)


def _new_weights(shapes: initialization.Shapes, config: Pretraining, store: Store) -> Weights:
    frequencies, seed = log_frequencies(store.counts), config.training.random_seed
    if config.recipe == "classic":
        return initialization.classic_weights(shapes, config.model.initializer_range, seed)
    weights = initialization.local_attention_weights(shapes, config.model, frequencies, seed)
    if config.cooccurrence_init:
        add_cooccurrence(weights, config.model, store.train.tokens, store.counts, seed)
    if _matches_words(config):
        word_matching.add_word_matching(weights, config.model, frequencies)
    return weights
