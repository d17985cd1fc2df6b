"""The token-store stage. No TensorFlow."""

import logging

from bertpre.config import CorpusConfig
from bertpre.config.resolved import Pretraining
from bertpre.corpus.files import is_hidden
from bertpre.corpus.fingerprint import difference, fingerprint_corpus
from bertpre.dataset.prepare import prepare_store
from bertpre.dataset.store import (
    RECORD,
    Store,
    describe_store,
    open_store,
    read_store_record,
    store_made_from,
    store_warnings,
)
from bertpre.errors import UserError
from bertpre.pipeline.plan import Plan
from bertpre.pipeline.vocabulary import ensure_vocabulary, refuse_change
from bertpre.run.folder import Run
from bertpre.run.manifests import PretrainingManifest
from bertpre.vocab import files
from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def ensure_store(plan: Plan[Pretraining], tokenizer: Tokenizer) -> Store:
    run, config = plan.run, plan.config
    stored = store_made_from(run.data)
    ours = (
        {RECORD, *read_store_record(run.data)["files"]} if (run.data / RECORD).exists() else set()
    )
    strangers = [x for x in run.data.glob("*") if x.name not in ours and not is_hidden(x.name)]
    if strangers or run.data.is_file():
        raise UserError(
            f"{run.data} is where the token store goes, but {[*strangers, run.data][0]} is not "
            "part of one. Move it, or choose another --output_dir."
        )
    now = fingerprint_corpus(config.corpus, stored)
    now["vocabulary"] = files.vocabulary_hash(run.vocab)
    trained = run.manifest
    if isinstance(trained, PretrainingManifest) and (change := difference(trained.text, now)):
        change = "its vocabulary is another" if change.startswith("--vocabulary") else change
        raise refuse_change(run, change)
    if stored and (change := difference(stored, now)):
        cause = "The vocabulary has changed" if change.startswith("--vocabulary") else change
        log.warning("%s, so the text is prepared again.", cause)
    if not stored or change:
        prepare_store(config.corpus, tokenizer, run.data, now)
        plan.save()
    return open_checked_store(run)


def open_checked_store(run: Run) -> Store:
    if not run.data.exists():
        raise UserError(f"{run} has no token store. Run `bertpre prepare` first.")
    store = open_store(run.data)
    if store.record["made_from"]["vocabulary"] != files.vocabulary_hash(run.vocab):
        raise UserError(
            f"The token store {run.data} was made with another vocabulary than {run.vocab}. "
            "Run `bertpre prepare` to make it again."
        )
    return store


def warn_if_text_changed(config: CorpusConfig, store: Store) -> None:
    """For `train`, which needs the store alone."""
    stored = store.record["made_from"]
    try:
        now = fingerprint_corpus(config, stored) | {"vocabulary": stored["vocabulary"]}
    except UserError:  # the text may well be gone
        return
    if change := difference(stored, now):
        log.warning("%s. Training goes on with the text as it was prepared.", change)


def announce_store(store: Store, tokenizer: Tokenizer, objective: str = "") -> None:
    """The short form of `inspect`."""
    for line in describe_store(store):
        log.info("%s", line)
    for warning in store_warnings(store, tokenizer, objective):
        log.warning("%s", warning)


def prepare(plan: Plan[Pretraining]) -> Store:
    """The `prepare` command. It makes a vocabulary only if the run has none that fits."""
    with plan.run.locked():
        tokenizer = ensure_vocabulary(plan, follows_text=False)
        store = ensure_store(plan, tokenizer)
    announce_store(store, tokenizer, plan.config.examples.objective)
    return store
