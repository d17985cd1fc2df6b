"""A pretraining run: vocabulary, token store, training and export."""

import dataclasses
import functools
import logging

from bertpre import export, stage
from bertpre.adapt import SAMPLED_TEXTS, announce_change, continued_weights, cut, warn_if_too_large
from bertpre.config import Config
from bertpre.config.resolve import Resolved, resolve_pretraining
from bertpre.dataset.batches import log_frequencies
from bertpre.dataset.mixture import weighted
from bertpre.dataset.sizes import size_of
from bertpre.dataset.store import Store
from bertpre.errors import UserError
from bertpre.plan import Plan
from bertpre.pretraining import data as stages
from bertpre.pretraining.distillation import DistillationObjective, Teacher, teacher_of
from bertpre.pretraining.initial import gradient_transform, new_weights
from bertpre.pretraining.objective import CorpusObjective, PretrainingObjective
from bertpre.pretraining.probing import Watcher
from bertpre.pretraining.sources import Sources
from bertpre.run import Result
from bertpre.run.checkpoints import PretrainingManifest, State
from bertpre.train.devices import Devices
from bertpre.vocab.files import read_tokenizer, vocabulary_hash

log = logging.getLogger(__name__)


def pretrain(plan: Plan[Config]) -> Result:
    """The whole job. Of several workers, the chief alone writes."""
    with stage.on_devices(plan) as devices:
        store = None
        if plan.timer.is_limited and not plan.resumes:  # before any long work
            hardware = stage.with_time_gone(plan, devices, devices.hardware())
            if devices.is_chief:
                stages.forecast(plan, hardware).warn_if_short()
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
    size = size_of(store, plan.config.corpus.shares)
    hardware = stage.with_time_gone(plan, devices, devices.hardware())
    resolved = resolve_pretraining(plan.asked, size, plan.facts(hardware))
    plan.timer.costs = stages.costs_of(resolved)
    config, model = resolved.config, resolved.model
    manifest = checkpoint.manifest if checkpoint else _first_manifest(plan, resolved, store)
    if not isinstance(manifest, PretrainingManifest) or manifest.store != store.record["files"]:
        raise UserError(
            f"{run} was trained on other data than {run.data}. Put that store back, or use a new "
            f"--output_dir with --init_checkpoint={run}."
        )
    sources = Sources(store, tokenizer, config, checkpoint.state if checkpoint else State())
    batches, examples = sources.train, config.examples
    steps_in_epoch = batches.epochs.rows_in_epoch / config.training.train_batch_size
    if checkpoint and stage.is_finished(checkpoint, resolved, steps_in_epoch):
        stage.say_finished(checkpoint.state)
        if devices.is_chief:
            stage.complete_folder(run, config)
        return checkpoint.state

    stages.announce_store(store, tokenizer, config.examples.objective)
    _announce(resolved)
    if sources.shares:
        log.info("Tokens %s", "\n".join(stages.forecast(plan, hardware).announce_sources()))
    if checkpoint and sources.has_changed and not sources.has_eval_file:
        # The held-out loss follows the weights, so the best one so far is of another test.
        state = dataclasses.replace(checkpoint.state, best_score=None, evaluations_without_best=0)
        checkpoint = dataclasses.replace(checkpoint, state=state)
    devices.keep(resolved.replicas)
    heldout, as_seen = sources.heldout(), weighted(store, sources.shares)
    objective: CorpusObjective
    if examples.objective == "distillation":
        if not plan.start:
            teacher = Teacher.read(run.teacher, manifest.teacher)
        elif (teacher := teacher_of(plan.start, tokenizer, store)) and devices.is_chief:
            manifest = dataclasses.replace(manifest, teacher=teacher.save(run.teacher))
        pools_cls = manifest.sentence_options.get("pooling") == "cls"
        objective = DistillationObjective(
            resolved, devices, teacher, batches, heldout, as_seen.counts, pools_cls
        )
        del teacher  # its weights are on the device now
    else:
        frequencies, is_new = log_frequencies(as_seen.counts), not (checkpoint or plan.start)
        is_new &= not plan.probe_file  # its time would be scaled up with that of a mere glance
        objective = PretrainingObjective(resolved, devices, batches, heldout, frequencies, is_new)
    objective.has_heldout = heldout.text is store.heldout
    objective.follow(sources)
    if plan.probe_file and devices.is_chief:
        objective.watcher = Watcher(objective, plan, resolved)
    has_new_tokens = bool(config.model.init_checkpoint and plan.learns_vocabulary)
    objective.transform = gradient_transform(resolved, has_new_tokens)

    shapes, seed = objective.network.shapes, config.training.random_seed
    initial = functools.partial(new_weights, resolved, as_seen)
    if plan.start:
        start = cut(plan.start, model.num_hidden_layers, spreads=True)
        initial = functools.partial(continued_weights, start, model, shapes, tokenizer, seed)
        if start is not plan.start or plan.learns_vocabulary:
            sentences = store.train.spread_sentences(SAMPLED_TEXTS)
            texts = [tokenizer.decode(ids.tolist()) for ids in sentences]
            announce_change(plan.start, model, tokenizer, texts)
        budget = config.training.budget
        warn_if_too_large(start.name, resolved.step, budget, steps_in_epoch, resolved.hardware)
    stage.train(objective, resolved, devices, run, manifest, checkpoint or initial, plan.timer)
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
    bow = config.examples.bow_loss_weight
    log.info(
        "%s with %s parameters; batches of %d x %d; %s with a learning rate of %.2g; dropout %g%s",
        model.title, f"{model.encoder_parameters if distils else model.parameters:,}",
        config.training.train_batch_size, config.examples.max_seq_length,
        config.optimization.optimizer, config.optimization.learning_rate, model.hidden_dropout_prob,
        f"; bag-of-words loss {bow:g}" if bow else "",
    )  # fmt: skip
