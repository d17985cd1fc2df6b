"""The stages before training, the vocabulary and the token store, and a look at them.

None of this imports TensorFlow.
"""

import itertools
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bertpre import storage
from bertpre.adapt import add_terms, warn_if_split_badly
from bertpre.config import Config, CorpusConfig, ReadingConfig
from bertpre.config.costs import Costs
from bertpre.config.hardware import Hardware
from bertpre.config.resolve import Resolved, resolve_pretraining
from bertpre.config.urls import is_url
from bertpre.dataset.batches import PretrainingBatch
from bertpre.dataset.prepare import prepare_store
from bertpre.dataset.sizes import size_of
from bertpre.dataset.store import (
    Store,
    describe_store,
    read_store_record,
    store_made_from,
    store_warnings,
)
from bertpre.errors import UserError
from bertpre.plan import Plan
from bertpre.pretraining.sources import Sources
from bertpre.progress import Progress
from bertpre.read.corpus import Corpus, corpus_warnings, in_shards, split_shard
from bertpre.read.files import (
    Fingerprint,
    difference,
    fingerprint_corpus,
    fingerprint_files,
    is_hidden,
)
from bertpre.read.sources import Source
from bertpre.run import Run
from bertpre.run.checkpoints import PretrainingManifest, State
from bertpre.run.forecast import Forecast
from bertpre.vocab import Tokenizer
from bertpre.vocab.files import (
    check_same_ids,
    read_tokenizer,
    read_vocabulary_record,
    save_vocabulary,
    vocabulary_hash,
    vocabulary_settings,
)
from bertpre.vocab.spiece import (
    SentencePieceTokenizer,
    has_turkish_casing,
    import_model,
    train_on_mixture,
    with_turkish_casing,
)

log = logging.getLogger(__name__)

_ROWS_MEASURED = 2048
_EXAMPLES_SHOWN = 3
_LONGEST_EARLY_PREPARATION = 30  # seconds
_CHECKED_WITH_TENSORFLOW = {
    "optimizer", "optimizer_args", "schedule", "schedule_args", "callbacks", "device", "attention"
}  # fmt: skip
_OF_A_CLUSTER = ("TF_CONFIG", "SLURM_STEP_NUM_TASKS")
_LABELS = {"mlm_nsp": ("B follows A", "B is random"), "mlm_sop": ("in order", "swapped")}


def _refuse_change(run: Run, change: str) -> UserError:
    return UserError(
        f"{run} has checkpoints, so its data stays as it is, but {change}. Undo that; or resume "
        f"with the stored data by `bertpre train`; or use a new --output_dir, with "
        f"--init_checkpoint={run} to start from these weights."
    )


def _vocabulary_settings(plan: Plan[Config], known: Fingerprint) -> Fingerprint:
    """What the vocabulary is made from, the corpus aside."""
    config, vocab = plan.config, plan.config.vocab
    found: Fingerprint = {"init_checkpoint": config.model.init_checkpoint}
    for flag in ("vocab_file", "add_tokens"):
        if name := getattr(vocab, flag):
            if not Path(name).is_file():
                raise UserError(f"--{flag}: {name} is not a file.")
            found[flag] = fingerprint_files([Path(name)], known.get(flag, ()))
    if not config.model.init_checkpoint or plan.learns_vocabulary:
        found["do_lower_case"] = vocab.do_lower_case
        # A stored vocabulary that records no language does not depend on one, and is kept.
        if vocab.do_lower_case and (not known.get("do_lower_case") or "language" in known):
            found["language"] = config.corpus.language
    if plan.learns_vocabulary:
        found |= {k: v for k, v in vars(vocab).items() if k.startswith("vocab_") and v}
    return found


def _fingerprint(config: CorpusConfig, known: Fingerprint, is_fixed: bool = False) -> Fingerprint:
    """It says that a text was prepared as a mixture, but not with which weights, which may vary."""
    is_mixed = "input_weights" in known or (config.input_weights and not is_fixed)
    return fingerprint_corpus(config, known) | ({"input_weights": "given"} if is_mixed else {})


def ensure_vocabulary(plan: Plan[Config], follows_text: bool = True) -> Tokenizer:
    """With `follows_text`, a learned vocabulary is learned again when the text has changed."""
    run, config = plan.run, plan.config
    record = read_vocabulary_record(run.vocab) if run.vocab.exists() or plan.resumes else {}
    before = record["made_from"] if record else {}
    now = {"settings": _vocabulary_settings(plan, before.get("settings", {})), "text": {}}
    change = difference(before["settings"], now["settings"]) if record else None
    if plan.learns_vocabulary and not plan.resumes and (follows_text or change or not record):
        stored = store_made_from(run.data)
        now["text"] = _fingerprint(config.corpus, stored or before.get("text", {}))
        is_prepared = stored and not difference(
            stored, now["text"] | {"vocabulary": stored["vocabulary"]}
        )
        if record and not is_prepared:
            change = change or difference(before["text"], now["text"])
    if record and not change:
        return read_tokenizer(run.vocab)
    if plan.resumes:
        raise _refuse_change(run, str(change))
    tokenizer = _make_tokenizer(plan)
    if record:
        log.warning("%s. The old vocabulary is kept as %s.", change, storage.set_aside(run.vocab))
    save_vocabulary(run.vocab, tokenizer, now)
    plan.save()
    return tokenizer


def check_vocabulary_settings(plan: Plan[Config]) -> None:
    """For `train`, whose --init_checkpoint may imply another vocabulary."""
    before = vocabulary_settings(plan.run.vocab)
    start = plan.config.model.init_checkpoint
    if before["init_checkpoint"] not in (start, start and start.partition("@")[0]):
        raise UserError(
            f"{plan.run.vocab} is not the tokenizer of --init_checkpoint. Use `bertpre pretrain`, "
            "which prepares the text again."
        )


def _paragraphs(corpus: Corpus) -> Iterator[str]:
    with Progress("Sampling") as progress:
        for passage in corpus.passages():
            yield from passage.paragraphs
            if passage.digest % 64 == 0 or len(passage.paragraphs) > 20:
                progress.update(corpus.share_read)


def _make_tokenizer(plan: Plan[Config]) -> Tokenizer:
    config, vocab = plan.config, plan.config.vocab
    if plan.start and not plan.learns_vocabulary:
        tokenizer = plan.start.tokenizer
        if config.corpus.input_file:
            warn_if_split_badly(plan.start, _first_texts(config.corpus))
    else:
        tokenizer = _own_tokenizer(config)
    if not vocab.add_tokens:
        return tokenizer
    lines = Source(Path(vocab.add_tokens), ReadingConfig()).lines(whole=True)
    return add_terms(tokenizer, [line.strip() for _, line in lines if line.strip()])


def _first_texts(config: CorpusConfig) -> list[str]:
    return [text[:1000] for text in itertools.islice(_paragraphs(Corpus(config)), 200)]


def _own_tokenizer(config: Config) -> Tokenizer:
    vocab = config.vocab
    turkish = vocab.do_lower_case and has_turkish_casing(config.corpus.language)
    if not vocab.vocab_file:
        texts = map(_paragraphs, Corpus(config.corpus).sources())
        sources = list(zip(config.corpus.shares or [1.0], texts, strict=True))
        model = train_on_mixture(sources, vocab, config.training.random_seed, turkish)
        return SentencePieceTokenizer(model, vocab.do_lower_case)
    model = import_model(Path(vocab.vocab_file))
    model = with_turkish_casing(model) if turkish else model
    tokenizer = SentencePieceTokenizer(model, vocab.do_lower_case)
    log.info("The vocabulary is %s, of %s tokens.", vocab.vocab_file, f"{len(tokenizer):,}")
    if config.corpus.input_file:  # better now than at the export
        check_same_ids(tokenizer, tokenizer.exported_spec(), _first_texts(config.corpus))
    return tokenizer


def make_vocabulary(plan: Plan[Config]) -> Tokenizer:
    """The `vocab` command."""
    with plan.run.locked():
        return ensure_vocabulary(plan)


def ensure_store(plan: Plan[Config], tokenizer: Tokenizer) -> Store:
    run, config = plan.run, plan.config
    stored = store_made_from(run.data)
    ours = [storage.RECORD, *read_store_record(run.data)["files"]] if run.has_store else []
    strangers = [x for x in run.data.glob("*") if x.name not in ours and not is_hidden(x.name)]
    if strangers or run.data.is_file():
        raise UserError(
            f"{run.data} is where the token store goes, but {[*strangers, run.data][0]} is not "
            "part of one. Move it, or choose another --output_dir."
        )
    trained = run.manifest.text if isinstance(run.manifest, PretrainingManifest) else {}
    now = _fingerprint(config.corpus, trained | stored, is_fixed=bool(trained))
    now["vocabulary"] = vocabulary_hash(run.vocab)
    change = stored and _store_difference(run, config.corpus, now)
    if trained and (refused := difference(trained, now) or _regrouped(run, config.corpus)):
        raise _refuse_change(run, refused)
    if change:
        log.warning("The text is prepared again, since %s.", change)
    if not stored or change:
        if not _copied_store(config, run, now):
            prepare_store(config.corpus, tokenizer, run.data, now)
        plan.save()
    return run.open_store()


def _copied_store(config: Config, run: Run, now: Fingerprint) -> bool:
    """Takes the store of the run in --init_checkpoint, if it is whole and of the same text."""
    start = Run(config.model.init_checkpoint or run.path)
    if not store_made_from(start.data) or _store_difference(start, config.corpus, now):
        return False
    if storage.first_changed(start.data, read_store_record(start.data)["files"]):
        return False
    log.info("The text is that of %s, so its token store is copied.", start)
    with storage.new_folder(run.data) as folder:
        shutil.copytree(start.data, folder, dirs_exist_ok=True)
    return True


def _store_difference(run: Run, config: CorpusConfig, now: Fingerprint) -> str | None:
    return difference(store_made_from(run.data), now) or _regrouped(run, config)


def _regrouped(run: Run, config: CorpusConfig) -> str | None:
    """The same files may be divided among the entries in another way, which weights would show."""
    if not (config.input_weights and run.data.exists()):
        return None
    stored = [source["files"] for source in read_store_record(run.data).get("sources", [])]
    is_same = len(stored) == len(config.input_file)
    if not any(map(is_url, [*config.input_file, *config.eval_file])):  # a store needs no server
        is_same = stored == [len(paths) for paths in Corpus(config).entries]
    return None if is_same else "the entries of --input_file divide the files in another way"


def warn_if_text_changed(config: CorpusConfig, store: Store) -> None:
    """For `train`, which needs the store alone."""
    stored = store.record["made_from"]
    try:
        now = _fingerprint(config, stored, is_fixed=True) | {"vocabulary": stored["vocabulary"]}
    except UserError:  # the text may well be gone
        return
    if change := difference(stored, now):
        log.warning("%s. Training goes on with the text as it was prepared.", change)


def announce_store(store: Store, tokenizer: Tokenizer, objective: str) -> None:
    """The short form of `inspect`."""
    for line in describe_store(store):
        log.info("%s", line)
    for warning in store_warnings(store, tokenizer, objective):
        log.warning("%s", warning)


def prepare(plan: Plan[Config]) -> Store:
    """The `prepare` command. It makes a vocabulary only if the run has none that fits."""
    with plan.run.locked():
        tokenizer = ensure_vocabulary(plan, follows_text=False)
        store = ensure_store(plan, tokenizer)
    announce_store(store, tokenizer, plan.config.examples.objective)
    return store


def early_preparation(plan: Plan[Config]) -> Callable[[], None] | None:
    """What makes the vocabulary and the store before the devices are known, where that is safe.

    It must be short, since too small a budget is only found after it.
    """

    def make() -> None:
        with plan.run.locked():
            ensure_store(plan, ensure_vocabulary(plan))

    may_be_worker = any(name in os.environ for name in _OF_A_CLUSTER)  # and only the chief writes
    is_unchecked = plan.asked.given().keys() & _CHECKED_WITH_TENSORFLOW
    if plan.resumes or plan.is_unsized or may_be_worker or is_unchecked:
        return None
    return make if 1 < plan.preparing_seconds() < _LONGEST_EARLY_PREPARATION else None


def costs_of(resolved: Resolved[Config]) -> Costs:
    tokens = resolved.config.training.max_eval_sequences * resolved.step.length
    return resolved.hardware.costs(resolved.step, tokens)


def forecast(plan: Plan[Config], hardware: Hardware) -> Forecast:
    if store := plan.store():
        data = size_of(store, plan.config.corpus.shares)
    else:  # `auto` may have chosen the vocabulary since the estimate
        data = plan.text_size._replace(vocab_size=plan.config.vocab.vocab_size)
    resolved = resolve_pretraining(plan.asked, data, plan.facts(hardware))
    return Forecast(
        resolved, resolved.step, data.tokens, not store, costs_of(resolved), plan.timer,
        plan.preparing_seconds(), plan.run.checkpoints.newest_record(), source_sizes=data.sources,
    )  # fmt: skip


def inspect_text(
    config: CorpusConfig, dump: Callable[[str], object] | None = None
) -> dict[str, Any]:
    """`dump` is given the text as read: a sentence a line, a blank line between documents."""
    corpus, is_first = Corpus(config), True
    with Progress("Reading") as progress:
        for shard in in_shards(corpus.passages()):
            sentences = split_shard(shard, config)
            corpus.summary.count_sentences(sentences.characters, sentences.document_starts)
            corpus.summary.garbled += sentences.garbled
            if dump:
                lines = [f"{text.strip()}\n" for text in sentences.texts]
                for index in sentences.document_starts[is_first:]:
                    lines[index] = f"\n{lines[index]}"
                dump("".join(lines))
            else:
                progress.update(corpus.share_read)
            is_first = False
    facts = corpus.facts()
    return facts | {"warnings": corpus_warnings(facts)}


def inspect_run(run: Run, config: Config) -> dict[str, Any]:
    """The facts of the run's text, and of the first sequences that it trains on."""
    store, tokenizer = run.open_store(), read_tokenizer(run.vocab)
    sources = Sources(store, tokenizer, config.with_derived({"train_batch_size": 1}), State())
    batch = sources.train.rows(0, min(_ROWS_MEASURED, sources.train.epochs.rows_in_epoch))
    facts, tokens = store.record["corpus"], len(store.train.tokens)
    held = store.spans("heldout")[-1][1] if sources.has_eval_file else len(store.heldout.tokens)
    labelled = batch.nsp_weights > 0
    rows = range(min(_EXAMPLES_SHOWN, len(batch.token_ids)))
    return dict(facts) | {
        "warnings": store_warnings(store, tokenizer, config.examples.objective),
        "vocab_size": len(tokenizer),
        "train_tokens": tokens,
        "heldout_tokens": len(store.heldout.tokens),
        "characters_per_token": facts["characters"] / (tokens + held),
        "byte_fallback_share": float(store.counts[tokenizer.is_byte].sum() / tokens),
        "nsp_random_share": float(batch.nsp_labels[labelled].mean()) if labelled.any() else None,
        "nsp_labelled_share": float(labelled.sum() / batch.sequence_ids.max(axis=1).sum()),
        "padding_share": float((batch.sequence_ids == 0).mean()),
        "masked_share": float(batch.mlm_weights.sum() / (batch.sequence_ids > 0).sum()),
        "examples": [_example(batch, row, tokenizer, config.examples.objective) for row in rows],
    }


def _example(
    batch: PretrainingBatch, row: int, tokenizer: Tokenizer, objective: str
) -> dict[str, Any]:
    """A sequence's first pair."""
    length = int((batch.sequence_ids[row] == 1).sum())
    masked = np.flatnonzero((batch.mlm_weights[row] > 0) & (batch.mlm_positions[row] < length))
    has_label = batch.nsp_weights[row, 0] > 0
    return {
        "text": tokenizer.decode(batch.token_ids[row, :length].tolist()),
        "targets": [tokenizer.tokens[i] for i in batch.mlm_targets[row, masked]],
        "label": _LABELS[objective][batch.nsp_labels[row, 0]] if has_label else None,
    }
