"""A pretraining run: vocabulary, token store, training and export."""

import dataclasses
import functools
import logging
from typing import Any

import numpy as np
import tensorflow as tf

from bertpre import export, stage
from bertpre.adapt import SAMPLED_TEXTS, announce_change, continued_weights, cut, warn_if_too_large
from bertpre.config import Config
from bertpre.config.resolve import DataSize, Resolved, resolve_pretraining
from bertpre.dataset.batches import Batches, PretrainingBatch, evaluation_batches, log_frequencies
from bertpre.dataset.store import Store
from bertpre.errors import UserError
from bertpre.models import bert_init
from bertpre.models.architecture import Weights
from bertpre.models.heads import pretraining_counts, pretraining_sums
from bertpre.models.kernels import Sampler
from bertpre.models.tensorflow_ops import Key, Network, TensorFlowOps
from bertpre.plan import Plan
from bertpre.pretraining import data as stages
from bertpre.pretraining.distillation import DistillationObjective, Teacher, teacher_of
from bertpre.run import Result
from bertpre.run.checkpoints import PretrainingManifest, State
from bertpre.runner import mean_metrics, measure_pretraining
from bertpre.train.devices import Devices
from bertpre.train.optimizers import GradientTransform, Tensors, freezing, training_first
from bertpre.train.step import Objective
from bertpre.vocab.files import read_tokenizer, vocabulary_hash

log = logging.getLogger(__name__)

_FIRST_BATCHES = 4
_METRICS = ("mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy")


class PretrainingObjective(Objective):
    """Masked LM and NSP."""

    score_name = "mlm_loss"

    def __init__(
        self,
        resolved: Resolved[Config],
        devices: Devices,
        train: Batches,
        heldout: Batches,
        log_frequencies: np.ndarray,
        is_new: bool = False,
    ) -> None:
        """The first evaluation of a model that `is_new` is only a glance."""
        examples, self._config = resolved.config.examples, resolved.config.training
        self._model, self._train, self._is_new = resolved.model, train, is_new
        self.loss_weights = {"mlm_loss": 1.0, "nsp_loss": examples.nsp_loss_weight}
        self.steps_in_epoch = train.epochs.rows_in_epoch / self._config.train_batch_size
        with devices.strategy.scope():
            shapes = self._model.encoder_shapes() | self._model.pretraining_shapes()
            self.network = Network(shapes, devices.precision, resolved.step.recompute)
        is_sampled = 0 < examples.softmax_samples < len(log_frequencies)
        self._sampler = Sampler(log_frequencies, examples.softmax_samples) if is_sampled else None
        # The best guess among a sample of the vocabulary is right too often to be an accuracy.
        self.metrics = [x for x in _METRICS if not (is_sampled and x == "mlm_accuracy")]
        self._log_frequencies = log_frequencies
        self._measure = self.network.function(measure_pretraining(self._model), compiled=True)
        batches = heldout.one_pass(self._config.eval_batch_size, self._config.max_eval_sequences)
        self.heldout = list(batches)

    def batch(self, step: int, first: int, count: int) -> PretrainingBatch:
        return self._train.rows(step * self._config.train_batch_size + first, count)

    def counts(self, batch: PretrainingBatch) -> Tensors:
        return pretraining_counts(TensorFlowOps(self.network), batch)

    def sums(self, batch: PretrainingBatch, key: Key, step: tf.Tensor) -> Tensors:
        among = self._sampler(self._config.random_seed, step) if self._sampler else None
        sums = pretraining_sums(TensorFlowOps(self.network, key, among), self._model, batch)
        return {name: sums[name] for name in self.metrics}

    def evaluate(self) -> dict[str, Any]:
        batches, self._is_new = self.heldout[: _FIRST_BATCHES if self._is_new else None], False
        targets = np.concatenate([x.mlm_targets[x.mlm_weights > 0] for x in batches])
        baseline = float(-self._log_frequencies[targets].mean())
        means = mean_metrics(map(self._measure, batches))
        return {name: means[name] for name in _METRICS} | {"frequency_loss": baseline}


def pretrain(plan: Plan[Config]) -> Result:
    """The whole job. Of several workers, the chief alone writes."""
    with stage.on_devices(plan) as devices:
        store = None
        if devices.is_chief:
            store = stages.ensure_store(plan, stages.ensure_vocabulary(plan))
        run, last = plan.run, _train(plan, devices, store)
        folder = export.when_done(run) if devices.is_chief else None
        return Result(run.path, folder, last.step, last.evaluation)


def train(plan: Plan[Config]) -> Result:
    """The `train` command."""
    if not plan.run.exists:
        raise UserError(
            f"{plan.run} is not a run. Use `bertpre pretrain`, or `bertpre prepare` first."
        )
    with stage.on_devices(plan) as devices:
        stages.check_vocabulary_settings(plan)
        store = plan.run.open_store()
        stages.warn_if_text_changed(plan.config.corpus, store)
        state = _train(plan, devices, store)
    return Result(plan.run.path, None, state.step, state.evaluation)


def _train(plan: Plan[Config], devices: Devices, store: Store | None) -> State:
    """Returns the state after the last step."""
    run, checkpoint = plan.run, stage.checkpoint_to_resume(plan.run, devices)
    store, tokenizer = store or run.open_store(), read_tokenizer(run.vocab)
    size = DataSize(len(tokenizer), len(store.train.tokens))
    resolved = resolve_pretraining(plan.asked, size, plan.facts(devices.hardware()))
    config, model = resolved.config, resolved.model
    manifest = checkpoint.manifest if checkpoint else _first_manifest(plan, resolved, store)
    if not isinstance(manifest, PretrainingManifest) or manifest.store != store.record["files"]:
        raise UserError(
            f"{run} was trained on other data than {run.data}. Put that store back, or use a new "
            f"--output_dir with --init_checkpoint={run}."
        )
    batches = Batches(store.train, tokenizer, config.examples, config.training.random_seed)
    steps_in_epoch = batches.epochs.rows_in_epoch / config.training.train_batch_size
    if checkpoint and stage.is_finished(checkpoint, resolved, steps_in_epoch):
        stage.say_finished(checkpoint.state)
        if devices.is_chief:
            stage.complete_folder(run, config)
        return checkpoint.state

    stages.announce_store(store, tokenizer, config.examples.objective)
    _announce(resolved)
    devices.keep(resolved.replicas)
    text, examples = store.heldout if len(store.heldout.tokens) else store.train, config.examples
    heldout = evaluation_batches(text, tokenizer, examples.objective, examples.max_seq_length)
    objective: Objective
    if examples.objective == "distillation":
        if not plan.start:
            teacher = Teacher.read(run.teacher, manifest.teacher)
        elif (teacher := teacher_of(plan.start, tokenizer, store)) and devices.is_chief:
            manifest = dataclasses.replace(manifest, teacher=teacher.save(run.teacher))
        pools_cls = manifest.sentence_options.get("pooling") == "cls"
        objective = DistillationObjective(
            resolved, devices, teacher, batches, heldout, store.counts, pools_cls
        )
        del teacher  # its weights are on the device now
    else:
        frequencies, is_new = log_frequencies(store.counts), not (checkpoint or plan.start)
        objective = PretrainingObjective(resolved, devices, batches, heldout, frequencies, is_new)
    objective.has_heldout = text is store.heldout
    has_new_tokens = bool(config.model.init_checkpoint and stages.is_learned(plan))
    objective.transform = gradient_transform(resolved, has_new_tokens)

    shapes, seed = objective.network.shapes, config.training.random_seed
    initial = functools.partial(new_weights, resolved, store)
    if plan.start:
        start = cut(plan.start, model.num_hidden_layers, spreads=True)
        initial = functools.partial(continued_weights, start, model, shapes, tokenizer, seed)
        if start is not plan.start or stages.is_learned(plan):
            sentences = store.train.spread_sentences(SAMPLED_TEXTS)
            texts = [tokenizer.decode(ids.tolist()) for ids in sentences]
            announce_change(plan.start, model, tokenizer, texts)
        budget = config.training.budget
        warn_if_too_large(start.name, resolved.step, budget, steps_in_epoch, resolved.hardware)
    stage.train(objective, resolved, devices, run, manifest, checkpoint or initial)
    return run.checkpoint("last").state


def _first_manifest(
    plan: Plan[Config], resolved: Resolved[Config], store: Store
) -> PretrainingManifest:
    config, model = resolved.config, resolved.model
    length, start = config.examples.max_seq_length, plan.start
    manifest = PretrainingManifest(
        settings=config.as_dict(),
        model=model,
        max_length=min(
            max(length, start.max_length if start else 0), model.max_position_embeddings
        ),
        vocabulary=vocabulary_hash(plan.run.vocab),
        text=store.record["made_from"],
        store=store.record["files"],
    )
    distils = config.examples.objective == "distillation"
    if start and distils and start.sentence_options.get("pooling", "other") != "other":
        return dataclasses.replace(
            manifest,
            sentence_options=start.sentence_options,
            sentence_length=start.embedding_length,
        )
    return manifest


def _announce(resolved: Resolved[Config]) -> None:
    config, model = resolved.config, resolved.model
    distils = config.examples.objective == "distillation"
    log.info(
        "%s with %s parameters; batches of %d x %d; %s with a learning rate of %.2g; dropout %g",
        model.title, f"{model.encoder_parameters if distils else model.parameters:,}",
        config.training.train_batch_size, config.examples.max_seq_length,
        config.optimization.optimizer, config.optimization.learning_rate, model.hidden_dropout_prob,
    )  # fmt: skip


def gradient_transform(
    resolved: Resolved[Config], has_new_tokens: bool
) -> GradientTransform | None:
    config, model = resolved.config, resolved.model
    if _matches_words(resolved):
        return freezing(bert_init.frozen_units(model), bert_init.FROZEN_STEPS)
    if has_new_tokens:
        # The new embeddings adapt to the layers, before the layers could adapt to rough ones.
        tables = (model.token_table, model.output_bias)
        return training_first(tables, config.optimization.num_warmup_steps)
    return None


def _matches_words(resolved: Resolved[Config]) -> bool:
    asked, objective = resolved.config.model, resolved.config.examples.objective
    is_new = asked.recipe == "fast" and not asked.init_checkpoint
    is_wanted = asked.word_matching and objective == "mlm_nsp"
    return is_new and is_wanted and bert_init.can_match_words(resolved.model)


def new_weights(resolved: Resolved[Config], store: Store) -> Weights:
    """For a run from scratch."""
    config, model, frequencies = resolved.config, resolved.model, log_frequencies(store.counts)
    shapes, seed = model.encoder_shapes() | model.pretraining_shapes(), config.training.random_seed
    if config.model.recipe == "classic":
        return bert_init.classic_weights(shapes, model.initializer_range, seed)
    if not model.position_table:
        return bert_init.classic_weights(shapes, model.initializer_range, seed)
    weights = bert_init.local_attention_weights(shapes, model, frequencies, seed)
    if config.model.cooccurrence_init:
        bert_init.add_cooccurrence(weights, model, store.train.tokens, store.counts, seed)
    if _matches_words(resolved):
        bert_init.add_word_matching(weights, model, frequencies)
    return weights
