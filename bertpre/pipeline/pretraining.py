"""The training stage of pretraining, and the whole job."""

import dataclasses
import logging
from typing import Any

from bertpre.config import Architecture, Config
from bertpre.config.recipes import with_recipe
from bertpre.dataset.batches import Batches, evaluation_batches, log_frequencies
from bertpre.dataset.store import Store
from bertpre.errors import UserError
from bertpre.export.reading import open_model
from bertpre.model import word_matching
from bertpre.model.parts import set_weights
from bertpre.model.pretraining import PretrainingModel
from bertpre.pipeline import data, reporting, session, starting, vocabulary
from bertpre.pipeline.exporting import export_when_done
from bertpre.pipeline.result import Result
from bertpre.pipeline.settings import Plan
from bertpre.training.checkpoints import Checkpoint, State
from bertpre.training.devices import Devices
from bertpre.training.loop import Loop
from bertpre.training.pretraining import PretrainingTask
from bertpre.vocab.files import read_tokenizer, vocabulary_hash
from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def pretrain(plan: Plan[Config]) -> Result:
    """Vocabulary, token store, training and export. Of several workers, the chief alone writes."""
    with session.training_session(plan) as devices:
        store, export = None, None
        if devices.is_chief:
            store = data.ensure_store(plan, vocabulary.ensure_vocabulary(plan))
        state = _train(plan, devices, store)
        if devices.is_chief:
            export = export_when_done(plan.run, "best" if state.stopped_early else "last")
        return Result(plan.run.path, export, state.step, state.evaluation)


def train(plan: Plan[Config]) -> Result:
    """The `train` command."""
    if not plan.run.exists:
        raise UserError(
            f"{plan.run} is not a run. Use `bertpre pretrain`, or `bertpre prepare` first."
        )
    with session.training_session(plan) as devices:
        vocabulary.check_vocabulary_settings(plan)
        store = data.open_checked_store(plan.run)
        data.warn_if_text_changed(plan.config.corpus, store)
        state = _train(plan, devices, store)
    return Result(plan.run.path, None, state.step, state.evaluation)


def _train(plan: Plan[Config], devices: Devices, store: Store | None) -> State:
    checkpoint = session.checkpoint_to_resume(plan, devices)
    store = store or data.open_checked_store(plan.run)
    tokenizer = read_tokenizer(plan.run.vocab)
    if checkpoint and checkpoint.made_from["store"] != store.record["files"]:
        raise UserError(
            f"{checkpoint.folder} was trained on other data than {plan.run.data}. Put that store "
            f"back, or use a new --output_dir with --init_checkpoint={plan.run}."
        )
    config, speed = plan.config, devices.from_chief(devices.flops_per_second)
    if not plan.resumes:
        config = with_recipe(config, len(tokenizer), len(store.train.tokens), speed)
    batches = Batches(store.train, tokenizer, config.examples, config.training.random_seed)
    steps_in_epoch = batches.epochs.rows_in_epoch / (config.training.train_batch_size or 1)
    if checkpoint and session.is_finished(checkpoint, config.training, steps_in_epoch):
        reporting.write_if_stale(plan.run, devices.is_chief)
        return checkpoint.state
    data.announce_store(store, tokenizer)
    if devices.is_chief:
        plan.with_config(config).save()
    loop = _make_loop(plan.with_config(config), devices, store, tokenizer, batches, checkpoint)
    with reporting.kept_up_to_date(plan.run, devices.is_chief) as refresh_report:
        return loop.run(refresh_report)


def _make_loop(
    plan: Plan[Config],
    devices: Devices,
    store: Store,
    tokenizer: Tokenizer,
    batches: Batches,
    checkpoint: Checkpoint | None,
) -> Loop:
    """The plan's settings are all resolved."""
    config, values = plan.config, plan.config.as_dict()
    shape = Architecture.of(values | {"vocab_size": len(tokenizer)})
    length, seed = values["max_seq_length"], config.training.random_seed
    with devices.strategy.scope():
        model = PretrainingModel(shape, devices.policy)
    model.encoder.recompute = config.devices.recompute_activations
    log.info(
        "A BERT of %s parameters; batches of %d x %d; %s at %.2g; dropout %g",
        f"{shape.parameters:,}", values["train_batch_size"], length, values["optimizer"],
        values["learning_rate"], shape.hidden_dropout_prob,
    )  # fmt: skip

    frequencies = log_frequencies(store.counts)
    max_length = checkpoint.made_from["max_length"] if checkpoint else length
    if config.model.init_checkpoint and not checkpoint:
        start = open_model(config.model.init_checkpoint)
        set_weights(model, starting.continued_weights(model, start, tokenizer, seed))
        max_length = min(max(length, start.max_length), shape.max_position_embeddings)
    elif not checkpoint:
        set_weights(model, starting.new_weights(model, config, frequencies))

    heldout_text = store.heldout if len(store.heldout.tokens) else store.train
    heldout = evaluation_batches(heldout_text, tokenizer, config.examples.objective, length)
    held = word_matching.held_units(shape) if starting.matches_words(config, shape) else {}
    task = PretrainingTask(
        model, batches, heldout, frequencies, config.training, values["nsp_loss_weight"], held
    )
    made_from: dict[str, Any] = {
        "settings": values,
        "shape": dataclasses.asdict(shape),
        "max_length": max_length,
        "vocabulary": vocabulary_hash(plan.run.vocab),
        "text": store.record["made_from"],
        "store": store.record["files"],
    }
    logits = values["masked_lm_prob"] * shape.vocab_size
    parts = session.accumulation_steps(shape, values["train_batch_size"], length, logits, devices)
    loop = Loop(
        task, config.fill({"gradient_accumulation_steps": parts}), devices, plan.run, made_from
    )
    if checkpoint:
        loop.restore(checkpoint)
    return loop
