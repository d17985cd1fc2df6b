"""The vocabulary stage. No TensorFlow."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from bertpre import storage
from bertpre.config import CorpusConfig, ReadingConfig
from bertpre.config.resolve import replaces_vocabulary
from bertpre.config.resolved import Pretraining
from bertpre.corpus.fingerprint import (
    Fingerprint,
    difference,
    fingerprint_corpus,
    fingerprint_files,
)
from bertpre.corpus.reader import Corpus
from bertpre.corpus.source import Source
from bertpre.dataset.store import store_made_from
from bertpre.errors import UserError
from bertpre.pipeline import advice
from bertpre.pipeline.plan import Plan
from bertpre.progress import Progress
from bertpre.run.folder import Run
from bertpre.vocab import files
from bertpre.vocab.extend import add_terms
from bertpre.vocab.normalize import has_turkish_casing
from bertpre.vocab.spiece import SentencePieceTokenizer, import_model, with_turkish_casing
from bertpre.vocab.tokenizer import Tokenizer
from bertpre.vocab.trainer import train_vocabulary

log = logging.getLogger(__name__)


def refuse_change(run: Run, change: str) -> UserError:
    return UserError(
        f"{run} has checkpoints, so its data stays as it is, but {change}. Undo that; or resume "
        f"with the stored data by `bertpre train`; or use a new --output_dir, with "
        f"--init_checkpoint={run} to start from these weights."
    )


def _vocabulary_settings(plan: Plan[Pretraining], known: Fingerprint) -> Fingerprint:
    """What the vocabulary is made from, the corpus aside."""
    config, vocab = plan.config, plan.config.vocab
    found: Fingerprint = {"init_checkpoint": config.init_checkpoint or None}
    for flag in ("vocab_file", "add_tokens"):
        if name := getattr(vocab, flag):
            if not Path(name).is_file():
                raise UserError(f"--{flag}: {name} is not a file.")
            found[flag] = fingerprint_files([Path(name)], known.get(flag, ()))
    if not config.init_checkpoint or is_learned(plan):
        found["do_lower_case"] = vocab.do_lower_case
        # A stored vocabulary that records no language does not depend on one, and is kept.
        if vocab.do_lower_case and (not known.get("do_lower_case") or "language" in known):
            found["language"] = config.corpus.language
    if is_learned(plan):
        found |= {k: v for k, v in vocab._asdict().items() if k.startswith("vocab_") and v}
    return found


def is_learned(plan: Plan[Pretraining]) -> bool:
    """From the run's own text."""
    if plan.start:
        return replaces_vocabulary(plan.config.vocab.vocab_size, plan.start)
    if plan.config.init_checkpoint:  # the run resumes, and does not open that model
        return "vocab_size" in files.read_vocabulary_record(plan.run.vocab)["made_from"]["settings"]
    return not plan.config.vocab.vocab_file


def ensure_vocabulary(plan: Plan[Pretraining], follows_text: bool = True) -> Tokenizer:
    """With `follows_text`, a learned vocabulary is learned again when the text has changed."""
    run, config = plan.run, plan.config
    record = files.read_vocabulary_record(run.vocab) if run.vocab.exists() or plan.resumes else {}
    before = record["made_from"] if record else {}
    now = {"settings": _vocabulary_settings(plan, before.get("settings", {})), "text": {}}
    change = difference(before["settings"], now["settings"]) if record else None
    if is_learned(plan) and not plan.resumes and (follows_text or change or not record):
        now["text"] = fingerprint_corpus(config.corpus, before.get("text", {}))
        stored = store_made_from(run.data)
        is_prepared = stored and not difference(
            stored, now["text"] | {"vocabulary": stored["vocabulary"]}
        )
        if record and not is_prepared:
            change = change or difference(before["text"], now["text"])
    if record and not change:
        return files.read_tokenizer(run.vocab)
    if plan.resumes:
        raise refuse_change(run, str(change))
    tokenizer = _make_tokenizer(plan)
    if record:
        log.warning("%s. The old vocabulary is kept as %s.", change, storage.set_aside(run.vocab))
    files.save_vocabulary(run.vocab, tokenizer, now)
    plan.save()
    return tokenizer


def check_vocabulary_settings(plan: Plan[Pretraining]) -> None:
    """For `train`, whose --init_checkpoint may imply another vocabulary."""
    before = files.read_vocabulary_record(plan.run.vocab)["made_from"]["settings"]
    if before["init_checkpoint"] != (plan.config.init_checkpoint or None):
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


def _make_tokenizer(plan: Plan[Pretraining]) -> Tokenizer:
    config, vocab = plan.config, plan.config.vocab
    if plan.start and not is_learned(plan):
        tokenizer = plan.start.tokenizer
        if config.corpus.input_file:
            advice.warn_if_split_badly(plan.start, _first_texts(config.corpus))
    else:
        tokenizer = _own_tokenizer(config)
    if not vocab.add_tokens:
        return tokenizer
    lines = Source(Path(vocab.add_tokens), ReadingConfig()).lines(whole=True)
    return add_terms(tokenizer, [line.strip() for _, line in lines if line.strip()])


def _first_texts(config: CorpusConfig) -> list[str]:
    return [text[:1000] for text in itertools.islice(_paragraphs(config), 200)]


def _own_tokenizer(config: Pretraining) -> Tokenizer:
    vocab = config.vocab
    turkish = vocab.do_lower_case and has_turkish_casing(config.corpus.language)
    if not vocab.vocab_file:
        seed = config.training.random_seed
        model = train_vocabulary(_paragraphs(config.corpus), vocab, seed, turkish)
        return SentencePieceTokenizer(model, vocab.do_lower_case)
    model = import_model(Path(vocab.vocab_file))
    model = with_turkish_casing(model) if turkish else model
    tokenizer = SentencePieceTokenizer(model, vocab.do_lower_case)
    log.info("The vocabulary is %s, of %s tokens.", vocab.vocab_file, f"{len(tokenizer):,}")
    if config.corpus.input_file:  # better now than at the export
        files.check_same_ids(tokenizer, tokenizer.spec, _first_texts(config.corpus))
    return tokenizer


def vocab(plan: Plan[Pretraining]) -> Tokenizer:
    """The `vocab` command."""
    with plan.run.locked():
        return ensure_vocabulary(plan)
