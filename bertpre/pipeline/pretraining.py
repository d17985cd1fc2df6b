"""A pretraining run: vocabulary, token store, training and export."""

import dataclasses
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
from bertpre.pipeline import advice, data, distilling, exporting, training, vocabulary
from bertpre.pipeline.plan import Plan
from bertpre.pretrained.bert import Weights
from bertpre.pretrained.cutting import cut
from bertpre.pretrained.families import family_of
from bertpre.run.checkpoints import State
from bertpre.run.folder import Result
from bertpre.run.manifests import PretrainingManifest
from bertpre.run.teacher import Teacher
from bertpre.tasks.pretraining import PretrainingTask
from bertpre.training.devices import Devices
from bertpre.training.step import TrainingTask
from bertpre.training.update import GradientTransform, freezing, training_first, unchanged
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
    if isinstance(before, PretrainingManifest):
        manifest = dataclasses.replace(
            before, settings=config.settings.as_dict(), model=config.model
        )
    else:
        manifest = _first_manifest(plan, config, store)
    teacher = None
    if config.distils and plan.start:
        teacher = distilling.teacher_of(plan.start, tokenizer, store)
        if devices.is_chief:
            manifest = dataclasses.replace(manifest, teacher=teacher.save(run.teacher))
    elif config.distils:
        teacher = Teacher.read(run.teacher, manifest.teacher)
    task = _make_task(config, devices, store, tokenizer, batches, teacher, manifest)
    del teacher  # its weights are on the device now

    initial = functools.partial(_new_weights, weight_shapes(task.model), config, store)
    if plan.start and not before:
        start = cut(plan.start, config.model.num_hidden_layers, spreads=True)
        seed = config.training.random_seed
        initial = functools.partial(continued_weights, task.model, start, tokenizer, seed)
        if start is not plan.start or vocabulary.is_learned(plan):
            sentences = store.train.spread_sentences(advice.SAMPLED_TEXTS)
            texts = [tokenizer.decode(ids.tolist()) for ids in sentences]
            advice.announce_change(plan.start, config.model, tokenizer, texts)
        budget = config.training.budget
        advice.warn_if_too_large(
            start.name, config.step, budget, steps_in_epoch, devices.hardware()
        )
    elif isinstance(task, PretrainingTask):
        task.is_new = not before
    transform = _gradient_transform(plan, config)
    training.train(task, config, devices, run, manifest, checkpoint or initial, transform)
    return run.checkpoint("last").state


def _first_manifest(
    plan: Plan[Pretraining], config: Pretraining, store: Store
) -> PretrainingManifest:
    length, start = config.examples.max_seq_length, plan.start
    manifest = PretrainingManifest(
        settings=config.settings.as_dict(),
        model=config.model,
        max_length=min(
            max(length, start.max_length if start else 0), config.model.max_position_embeddings
        ),
        vocabulary=vocabulary_hash(plan.run.vocab),
        text=store.record["made_from"],
        store=store.record["files"],
    )
    if start and config.distils and start.sentence_options.get("pooling", "other") != "other":
        return dataclasses.replace(
            manifest,
            sentence_options=start.sentence_options,
            sentence_length=start.embedding_length,
        )
    return manifest


def _make_task(
    config: Pretraining,
    devices: Devices,
    store: Store,
    tokenizer: Tokenizer,
    batches: Batches,
    teacher: Teacher | None,
    manifest: PretrainingManifest,
) -> TrainingTask:
    examples, optimization = config.examples, config.optimization
    parameters = config.model.encoder_parameters if teacher else config.model.parameters
    log.info(
        "%s with %s parameters; batches of %d x %d; %s with a learning rate of %.2g; dropout %g",
        family_of(config.model).title, f"{parameters:,}", config.training.train_batch_size,
        examples.max_seq_length, optimization.optimizer, optimization.learning_rate,
        config.model.hidden_dropout_prob,
    )  # fmt: skip
    devices.keep(config.training.replicas)
    text = store.heldout if len(store.heldout.tokens) else store.train
    heldout = evaluation_batches(text, tokenizer, examples.objective, examples.max_seq_length)
    if teacher:
        pools_cls = manifest.sentence_options.get("pooling") == "cls"
        return distilling.make_task(
            teacher, config, devices, batches, heldout, store.counts, pools_cls
        )
    with devices.strategy.scope():
        model = PretrainingModel(config.model, devices.policy)
    return PretrainingTask(
        model, batches, heldout, log_frequencies(store.counts), config.training,
        examples.nsp_loss_weight, examples.softmax_samples,
    )  # fmt: skip


def _gradient_transform(plan: Plan[Pretraining], config: Pretraining) -> GradientTransform:
    if _matches_words(config):
        return freezing(word_matching.frozen_units(config.model), word_matching.FROZEN_STEPS)
    if config.init_checkpoint and vocabulary.is_learned(plan):
        # The new embeddings adapt to the layers, before the layers could adapt to rough ones.
        tables = (initialization.TOKEN_TABLE, initialization.OUTPUT_BIAS)
        return training_first(tables, config.optimization.num_warmup_steps)
    return unchanged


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
