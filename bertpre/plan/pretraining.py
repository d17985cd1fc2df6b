"""Plans a pretraining run: the defaults that suit its text and its starting model."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bertpre.config import PRESETS, Config, CorpusConfig
from bertpre.config.recipes import architecture_of
from bertpre.config.resolve import replaces_vocabulary
from bertpre.dataset.store import open_store, read_store_record
from bertpre.errors import UserError
from bertpre.plan import Plan
from bertpre.plan.settings import check_run_urls, over_stored, shown
from bertpre.pretrained import PretrainedModel, open_model
from bertpre.read.content import PROSE, with_defaults_for
from bertpre.read.corpus import Corpus, joint_content
from bertpre.read.files import check_output_dir, find_files, local_entries
from bertpre.run import Run
from bertpre.run.metrics import counted
from bertpre.run.timer import now
from bertpre.tasks.probe import ProbeFile
from bertpre.vocab.files import vocabulary_settings
from bertpre.vocab.spiece import check_size

log = logging.getLogger(__name__)

_SHORT_TEXTS_IN_DISTILLATION = 0.5  # so that queries and single sentences come out right too


def plan_pretraining(
    run: Run,
    given: Mapping[str, Any],
    reads_text: bool = True,
    trains: bool = True,
    started: float | None = None,
) -> Plan[Config]:
    started = started or now()
    asked, resumes = over_stored(Config, run, given, trains)
    _check_weights(asked.corpus, run, resumes or not reads_text)
    for flag in ("input_file", "eval_file"):
        if reads_text and (named := local_entries(getattr(asked.corpus, flag))):
            find_files(named, flag)
            check_output_dir(run.path, named, flag)
    unread = {} if reads_text else {"input_file": (), "eval_file": ()}
    reads_text &= check_run_urls(run, asked.as_dict() | unread)
    # Before the text is first read, which may mean a long download.
    probe = ProbeFile.read(name) if (name := asked.as_dict()["probe_file"]) else None
    if resumes:
        return Plan(run, asked, None, started, probe)
    asked = _for_content(asked, run, reads_text)
    if asked.model.init_checkpoint:
        start = open_model(asked.model.init_checkpoint)
        asked = _for_start(asked, start)
        asked = asked.replace(init_checkpoint=start.pinned_name or asked.model.init_checkpoint)
        return Plan(run, asked, start.read_now() if trains else start, started, probe)
    if asked.examples.objective == "distillation":
        raise UserError("--objective=distillation needs a model: name one with --init_checkpoint.")
    if asked.vocab.add_tokens:
        raise UserError("--add_tokens extends a trained model: name one with --init_checkpoint.")
    if not (kind := architecture_of(asked.as_dict())).has_nsp_head:
        if asked.given().get("objective", "mlm") != "mlm":
            raise UserError(
                f"{kind.title} has no segments and no NSP head. Use --objective=mlm, or "
                "--architecture=bert."
            )
        asked = asked.with_derived({"objective": "mlm"})
    names_a_size = asked.model.preset in PRESETS or asked.model.bert_config_file
    if run.vocab.exists() and not (reads_text and names_a_size):  # the learned vocabulary stays
        learned = vocabulary_settings(run.vocab)
        size = asked.vocab.vocab_size or learned.get("vocab_size")
        asked = asked.with_derived({"vocab_size": size})
    plan = Plan(run, asked, None, started, probe)
    if not plan.config.vocab.vocab_file:
        check_size(plan.config.vocab.vocab_size)
    return plan


def _check_weights(corpus: CorpusConfig, run: Run, keeps_store: bool) -> None:
    if not (weights := corpus.input_weights):
        return
    flag, entries = f"--input_weights={shown(weights)}", len(corpus.input_file)
    if len(weights) != entries:
        raise UserError(
            f"{flag} has {counted(len(weights), 'weight')}, but --input_file has {entries}: "
            f"{shown(corpus.input_file)}. Give one weight to each entry; a folder or a glob in "
            "quotes is one. --input_weights= with no value takes the weights away."
        )
    if not any(weights):
        raise UserError(f"{flag} leaves nothing to train on. Give some entry a weight above 0.")
    is_kept = keeps_store and run.has_store
    if is_kept and len(open_store(run.data, check=()).spans("train")) != entries:
        raise UserError(
            f"{run.data} was not prepared as {entries} sources, so {flag} cannot apply to it. "
            f"Use `bertpre pretrain` and a new --output_dir, with --init_checkpoint={run} to "
            "start from this model."
        )


def _for_content(asked: Config, run: Run, reads_text: bool) -> Config:
    """With the defaults that suit a text that is not prose."""
    content, may_be_prose = PROSE, False  # --line_layout changes neither FASTA nor a token store
    if reads_text and asked.corpus.input_file:
        guesses = Corpus(asked.corpus).first_guesses()
        content = joint_content(guesses)
        may_be_prose = any(x.get("input_format") != "fasta" for x in guesses)
    elif run.has_store:
        content = read_store_record(run.data)["corpus"].get("content", PROSE)
    if not content:
        return asked
    learned = vocabulary_settings(run.vocab) if run.vocab.exists() else {}
    return with_defaults_for(content, asked, learned, may_be_prose)


def _for_start(asked: Config, start: PretrainedModel) -> Config:
    """With the objective and the casing that suit the starting model, unless they are given."""
    given, derived = asked.given(), dict[str, Any]()
    if has_new_vocabulary := replaces_vocabulary(asked.vocab.vocab_size, start):
        check_size(given.get("vocab_size", 0))
        upper, lower = start.tokenizer.encode_texts(["The", "the"]).rows()
        derived["do_lower_case"] = np.array_equal(upper, lower)
    is_cut = (asked.model.num_hidden_layers or math.inf) < start.architecture.num_hidden_layers
    changes = is_cut or has_new_vocabulary or asked.vocab.add_tokens
    if is_cut or (changes and start.sentence_options):
        derived["objective"] = "distillation"
    if (derived | given).get("objective") != "distillation":
        asked = _for_masked_lm(asked, start)
    elif changes:
        start.check_vectors()
        derived["short_seq_prob"] = _SHORT_TEXTS_IN_DISTILLATION
    else:
        raise UserError(
            f"--objective=distillation has nothing to teach a copy of {start.name}. Give fewer "
            "--num_hidden_layers or another --vocab_size."
        )
    return asked.with_derived({k: v for k, v in derived.items() if k not in given})


def _for_masked_lm(asked: Config, start: PretrainedModel) -> Config:
    if start.sentence_options and "objective" not in asked.given():
        raise UserError(
            f"{start.name} is an embedding model, and masked LM would ruin its vectors. To adapt "
            "it to your text, use `bertpre finetune --task=embedding`. To make a plain masked "
            "language model of it, give --objective=mlm."
        )
    if not start.architecture.has_nsp_head:
        if asked.given().get("objective", "mlm") != "mlm":
            raise UserError(f"{start.name} has no NSP head. Leave out --objective, or use mlm.")
        log.info("%s has no NSP head, so it continues with masked LM alone.", start.name)
        asked = asked.with_derived({"objective": "mlm"})
    if start.objective != asked.examples.objective and "objective" not in asked.given():
        log.warning(
            "%s was trained with --objective=%s, and this run has the default, %s.",
            start.name, start.objective, asked.examples.objective,
        )  # fmt: skip
    return asked
