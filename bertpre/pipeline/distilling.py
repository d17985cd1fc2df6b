"""Sets up a run that distils: its teacher, its student and their task."""

import dataclasses

import numpy as np

from bertpre.config.resolved import Pretraining
from bertpre.dataset.batches import Batches
from bertpre.dataset.respelling import Respeller
from bertpre.dataset.store import Store
from bertpre.model.encoder import Encoder
from bertpre.model.initialization import OUTPUT_BIAS, TOKEN_TABLE
from bertpre.model.layers import set_weights
from bertpre.model.loading import check_encoder
from bertpre.model.pretraining import HeadlessModel, PretrainingModel
from bertpre.pretrained.bert import from_huggingface, to_huggingface
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.teacher import Teacher
from bertpre.tasks.distillation import DistillationTask
from bertpre.training.devices import Devices
from bertpre.vocab.spelling import extends, spellings
from bertpre.vocab.tokenizer import Tokenizer


def teacher_of(start: PretrainedModel, tokenizer: Tokenizer, store: Store) -> Teacher:
    """For a student with this tokenizer and this text."""
    check_encoder(start)
    is_used = store.counts > 0
    is_used[store.heldout.tokens] = True
    is_used[list(tokenizer.special)] = True
    spelled = [x if is_used[i] else [] for i, x in enumerate(spellings(start.tokenizer, tokenizer))]
    old_ids, rows = np.unique([i for ids in spelled for i in ids], return_inverse=True)
    weights = {k: v for k, v in start.weights.items() if k.startswith("encoder.")}
    weights[TOKEN_TABLE] = weights[TOKEN_TABLE][old_ids]
    shares_tokens = len(tokenizer) == len(start.tokenizer) and extends(tokenizer, start.tokenizer)
    return Teacher(
        dataclasses.replace(start.config, vocab_size=len(old_ids)),
        to_huggingface(weights),
        rows.astype(np.int32),
        np.array([len(ids) for ids in spelled], np.int32),
        shares_tokens,
        lends_mlm_head=shares_tokens
        and OUTPUT_BIAS in start.weights
        and not start.sentence_options,
    )


def make_task(
    teacher: Teacher,
    config: Pretraining,
    devices: Devices,
    train: Batches,
    heldout: Batches,
    counts: np.ndarray,
    pools_cls: bool,
) -> DistillationTask:
    kind = PretrainingModel if teacher.lends_mlm_head else HeadlessModel
    with devices.strategy.scope():
        student = kind(config.model, devices.policy)
        encoder = Encoder(teacher.config, devices.policy, has_pooler=False)
    set_weights(encoder, from_huggingface(teacher.weights), "encoder")
    positions = teacher.config.max_position_embeddings
    respell = Respeller(teacher.spelling_rows, teacher.spelling_lengths, counts, positions)
    return DistillationTask(
        student, encoder, respell, train, heldout, config.training, not teacher.shares_tokens,
        pools_cls,
    )  # fmt: skip
