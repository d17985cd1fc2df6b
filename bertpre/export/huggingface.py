"""Writes the folder that transformers loads as a stock model of its family."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tensorflow as tf

from bertpre.export import checks
from bertpre.export.card import model_card
from bertpre.model import loading, reference
from bertpre.model.encoder import Tokens
from bertpre.model.heads import Features
from bertpre.model.initialization import OUTPUT_BIAS
from bertpre.pretrained import sentence
from bertpre.pretrained.family import PRETRAINING
from bertpre.pretrained.handle import PretrainedModel
from bertpre.pretrained.reading import CONFIG, WEIGHTS, read_folder
from bertpre.run.manifests import ExportManifest
from bertpre.tasks import task_of


def write_huggingface(pretrained: PretrainedModel, folder: Path, manifest: ExportManifest) -> None:
    config = json.dumps(bert_config(pretrained), indent=2, ensure_ascii=False)
    (folder / CONFIG).write_text(config + "\n", encoding="utf-8")
    special = pretrained.tokenizer.special
    weights = pretrained.family.write_weights(pretrained.weights, _bert_class(pretrained), special)
    (folder / WEIGHTS).write_bytes(safetensors.numpy.save(weights, {"format": "pt"}))
    if options := pretrained.sentence_options:
        sentence.write_files(
            folder, options, pretrained.config.hidden_size, pretrained.embedding_length
        )
    (folder / "README.md").write_text(model_card(pretrained, manifest), encoding="utf-8")
    _check(read_folder(folder, str(folder)), pretrained)


def _bert_class(pretrained: PretrainedModel) -> str:
    if task := task_of(pretrained):
        return task.huggingface_class if task.is_stock else "BertModel"
    return PRETRAINING if OUTPUT_BIAS in pretrained.weights else "BertModel"


def bert_config(pretrained: PretrainedModel) -> dict[str, Any]:
    family, special = pretrained.family, pretrained.tokenizer.special
    config: dict[str, Any] = {
        "architectures": [family.architecture(_bert_class(pretrained))],
        "model_type": family.model_type,
        **family.write_config(loading.for_fine_tuning(pretrained.config), special),
        "tie_word_embeddings": True,
    }
    if (task := task_of(pretrained)) and task.labels:
        config["problem_type"] = task.problem_type
        config["id2label"] = dict(enumerate(task.labels))
        config["label2id"] = {label: index for index, label in enumerate(task.labels)}
    return config


def _check(written: PretrainedModel, trained: PretrainedModel) -> None:
    """The NumPy encoder, on the files as they were written, must give the trained logits."""
    inputs = {name: array[:1] for name, array in checks.probe(trained).items()}
    tokens = Tokens.padded(*inputs.values())
    states = reference.encode(
        written, tokens.token_ids.numpy()[0], tokens.type_ids.numpy()[0]
    ).states
    if task := task_of(trained):
        head = loading.loaded(task.make_head(written.config), written, "head")
        pooled = None
        if head.reads_pooled:
            pooled = tf.constant(reference.pool(written, states)[None], tf.float32)
        features = Features(tf.constant(states[None], tf.float32), pooled, tokens.sequence_ids)
        found = head.logits(features, lambda x: x)
        expected = task.load_model(trained)(tokens)
    elif OUTPUT_BIAS not in trained.weights:
        found, expected = states, loading.load_encoder(trained)(tokens).hidden_states[-1][0]
    else:
        nsp = np.zeros(2)
        if written.config.has_nsp_head:
            nsp = reference.dense(written, "nsp", reference.pool(written, states))
        found = np.append(reference.mlm_logits(written, states), nsp)
        model, positions = loading.load_pretraining_model(trained), tokens.position_ids
        expected = np.append(*model(tokens, positions, positions[:, :1]))
    checks.check_close(found, expected, "Hugging Face")
