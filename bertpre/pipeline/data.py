"""The vocabulary stage and the token-store stage. Neither imports TensorFlow."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertpre import storage
from bertpre.config import Config, CorpusConfig, ReadingConfig
from bertpre.corpus.files import is_hidden
from bertpre.corpus.fingerprint import (
    Fingerprint,
    difference,
    fingerprint_corpus,
    fingerprint_files,
)
from bertpre.corpus.reader import Corpus
from bertpre.corpus.source import Source
from bertpre.corpus.summary import describe
from bertpre.dataset.prepare import prepare_store
from bertpre.dataset.store import RECORD, Store, open_store, read_store_record
from bertpre.errors import UserError
from bertpre.export.reading import open_model
from bertpre.pipeline.settings import Plan
from bertpre.progress import Progress
from bertpre.run_folder import RunFolder
from bertpre.training.checkpoints import Checkpoints
from bertpre.vocab import files
from bertpre.vocab.agreement import check_same_ids
from bertpre.vocab.extend import add_terms
from bertpre.vocab.spiece import SentencePieceTokenizer, import_model
from bertpre.vocab.tokenizer import Tokenizer
from bertpre.vocab.trainer import train_vocabulary

log = logging.getLogger(__name__)


def _vocabulary_settings(config: Config, known: Fingerprint) -> Fingerprint:
    """What the vocabulary is made from, the corpus aside."""
    vocab = config.vocab
    found: Fingerprint = {"init_checkpoint": config.model.init_checkpoint}
    for flag in ("vocab_file", "add_tokens"):
        if name := getattr(vocab, flag):
            if not Path(name).is_file():
                raise UserError(f"--{flag}: {name} is not a file.")
            found[flag] = fingerprint_files([Path(name)], known.get(flag, ()))
    if not config.model.init_checkpoint:
        found["do_lower_case"] = vocab.do_lower_case
    if _is_learned(config):
        found |= {
            k: v for k, v in dataclasses.asdict(vocab).items() if k.startswith("vocab_") and v
        }
    return found


def _is_learned(config: Config) -> bool:
    return not (config.model.init_checkpoint or config.vocab.vocab_file)


def _store_made_from(run: RunFolder) -> Fingerprint:
    return dict(read_store_record(run.data)["made_from"]) if (run.data / RECORD).exists() else {}


def _refuse_change(run: RunFolder, change: str) -> UserError:
    return UserError(
        f"{run} has checkpoints, so its data stays as it is, but {change}. Undo that; or carry on "
        f"with the stored data by `bertpre train`; or use a new --output_dir, with "
        f"--init_checkpoint={run} to start from these weights."
    )


def ensure_vocabulary(plan: Plan[Config], follows_text: bool = True) -> Tokenizer:
    """With `follows_text`, a learned vocabulary is learned again when the text has changed."""
    run, config = plan.run, plan.config
    record = files.read_vocabulary_record(run.vocab) if run.vocab.exists() or plan.resumes else {}
    before = record.get("made_from", {})
    now = {"settings": _vocabulary_settings(config, before.get("settings", {})), "text": {}}
    change = difference(before["settings"], now["settings"]) if record else None
    if _is_learned(config) and not plan.resumes and (follows_text or change or not record):
        now["text"] = fingerprint_corpus(config.corpus, before.get("text", {}))
        stored = _store_made_from(run)
        is_prepared = stored and not difference(
            stored, now["text"] | {"vocabulary": stored["vocabulary"]}
        )
        if record and not is_prepared:
            change = change or difference(before["text"], now["text"])
    if record and not change:
        return files.read_tokenizer(run.vocab)
    if plan.resumes:
        raise _refuse_change(run, str(change))
    tokenizer = _make_tokenizer(config)
    if record:
        log.warning("%s. The old vocabulary is kept as %s.", change, storage.set_aside(run.vocab))
    files.save_vocabulary(run.vocab, tokenizer, now)
    plan.save()
    return tokenizer


def check_vocabulary_settings(plan: Plan[Config]) -> None:
    """For `train`, whose --init_checkpoint may imply another vocabulary."""
    before = files.read_vocabulary_record(plan.run.vocab)["made_from"]["settings"]
    if before["init_checkpoint"] != plan.config.model.init_checkpoint:
        raise UserError(
            f"{plan.run.vocab} is not the tokenizer of --init_checkpoint. Use `bertpre pretrain`, "
            "which prepares the text again."
        )


def _paragraphs(config: CorpusConfig) -> Iterator[str]:
    corpus = Corpus(config)
    with Progress("Sampling") as progress:
        for passage in corpus.passages():
            yield from passage.paragraphs
            if passage.digest % 64 == 0 or len(passage.paragraphs) > 20:
                progress.update(corpus.share_read)


def _make_tokenizer(config: Config) -> Tokenizer:
    vocab = config.vocab
    if config.model.init_checkpoint:
        tokenizer = open_model(config.model.init_checkpoint).tokenizer
        if not vocab.add_tokens:
            return tokenizer
        lines = Source(Path(vocab.add_tokens), ReadingConfig()).lines(whole=True)
        return add_terms(tokenizer, [line.strip() for _, line in lines if line.strip()])
    if not vocab.vocab_file:
        model = train_vocabulary(_paragraphs(config.corpus), vocab, config.training.random_seed)
        return SentencePieceTokenizer(model, vocab.do_lower_case)
    tokenizer = SentencePieceTokenizer(import_model(Path(vocab.vocab_file)), vocab.do_lower_case)
    log.info("The vocabulary is %s, of %s pieces.", vocab.vocab_file, f"{len(tokenizer):,}")
    if config.corpus.input_file:  # better now than at the export
        sample = [text[:1000] for text in itertools.islice(_paragraphs(config.corpus), 200)]
        check_same_ids(tokenizer, tokenizer.spec, sample)
    return tokenizer


def ensure_store(plan: Plan[Config], tokenizer: Tokenizer) -> Store:
    run, config = plan.run, plan.config
    stored = _store_made_from(run)
    ours = {RECORD, *read_store_record(run.data)["files"]} if stored else set()
    strangers = [x for x in run.data.glob("*") if x.name not in ours and not is_hidden(x.name)]
    if strangers or run.data.is_file():
        raise UserError(
            f"{run.data} is where the token store goes, but {[*strangers, run.data][0]} is not "
            "part of one. Move it, or choose another --output_dir."
        )
    now = fingerprint_corpus(config.corpus, stored)
    now["vocabulary"] = files.vocabulary_hash(run.vocab)
    trained = Checkpoints(run.checkpoints).made_from()
    if trained and (change := difference(trained["text"], now)):
        change = "its vocabulary is another" if change.startswith("--vocabulary") else change
        raise _refuse_change(run, change)
    if stored and (change := difference(stored, now)):
        cause = "The vocabulary has changed" if change.startswith("--vocabulary") else change
        log.warning("%s, so the text is prepared again.", cause)
    if not stored or change:
        prepare_store(config.corpus, tokenizer, run.data, now)
        plan.save()
    return open_checked_store(run)


def open_checked_store(run: RunFolder) -> Store:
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


def store_warnings(store: Store, tokenizer: Tokenizer) -> list[str]:
    warnings = list(store.record["corpus"]["warnings"])
    if not len(store.heldout.tokens):
        warnings.append(
            "The text is too short to hold any out, so the held-out figures are measured on the "
            "training text. Add text, or name an --eval_file."
        )
    elif store.record["heldout_by"] == "end":
        warnings.append("No whole document could be spared, so the end of the text is held out.")
    elif store.record["heldout_by"] == "document" and len(store.heldout.tokens) > 0.2 * len(
        store.train.tokens
    ):
        warnings.append(
            "The documents are few, so much text is held out. Name a small --eval_file."
        )
    shares = store.counts / store.counts.sum()
    if (unknown := shares[tokenizer.special.unk]) > 0.005:
        warnings.append(f"{unknown:.1%} of the tokens are unknown to the vocabulary. Use another.")
    if (in_bytes := shares[tokenizer.is_byte].sum()) > 0.15:
        warnings.append(
            f"{in_bytes:.0%} of the tokens are single bytes. A larger vocabulary, or one made for "
            "this language, would learn faster."
        )
    return warnings


def report_store(store: Store, tokenizer: Tokenizer) -> None:
    """The short form of `inspect`."""
    for line in describe(store.record["corpus"]):
        log.info("%s", line)
    sizes: list[Any] = [len(store.train.tokens), len(store.heldout.tokens), len(tokenizer)]
    log.info("%s tokens to train on, %s held out, %s pieces", *(f"{size:,}" for size in sizes))
    for reason, count in store.record.get("heldout_dropped", {}).items():
        log.info("  left out of --eval_file: %s: %s", reason, f"{count:,}")
    for warning in store_warnings(store, tokenizer):
        log.warning("%s", warning)


def vocab(plan: Plan[Config]) -> Tokenizer:
    """The `vocab` command."""
    with plan.run.locked():
        return ensure_vocabulary(plan)


def prepare(plan: Plan[Config]) -> Store:
    """The `prepare` command. It makes a vocabulary only if the run has none that fits."""
    with plan.run.locked():
        tokenizer = ensure_vocabulary(plan, follows_text=False)
        store = ensure_store(plan, tokenizer)
    report_store(store, tokenizer)
    return store
