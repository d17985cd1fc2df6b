"""Writes the folder that transformers loads as stock BERT."""

import dataclasses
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
from bertpre.pretrained.bert import to_huggingface
from bertpre.pretrained.handle import PretrainedModel
from bertpre.pretrained.reading import CONFIG, WEIGHTS, read_folder
from bertpre.run.manifests import ExportManifest
from bertpre.tasks import task_of


def write_huggingface(pretrained: PretrainedModel, folder: Path, manifest: ExportManifest) -> None:
    config = json.dumps(bert_config(pretrained), indent=2, ensure_ascii=False)
    (folder / CONFIG).write_text(config + "\n", encoding="utf-8")
    weights = to_huggingface(pretrained.weights)
    (folder / WEIGHTS).write_bytes(safetensors.numpy.save(weights, {"format": "pt"}))
    (folder / "README.md").write_text(model_card(pretrained, manifest), encoding="utf-8")
    _check(read_folder(folder, str(folder)), pretrained)


def bert_config(pretrained: PretrainedModel) -> dict[str, Any]:
    config: dict[str, Any] = {
        "architectures": ["BertForPreTraining"],
        "model_type": "bert",
        **dataclasses.asdict(loading.for_fine_tuning(pretrained.config)),
        "pad_token_id": pretrained.tokenizer.special.pad,
        "tie_word_embeddings": True,
    }
    if task := task_of(pretrained):
        config["architectures"] = [task.huggingface_class if task.is_stock else "BertModel"]
        config["problem_type"] = task.problem_type
        config["id2label"] = dict(enumerate(task.labels))
        config["label2id"] = {label: index for index, label in enumerate(task.labels)}
    return config


def _check(written: PretrainedModel, trained: PretrainedModel) -> None:
    """The NumPy encoder, on the files as they were written, must give the trained logits."""
    inputs = {name: array[:1] for name, array in checks.probe(trained).items()}
    tokens = Tokens.padded(*inputs.values())
    states = reference.encode(written, inputs["input_ids"][0], inputs["token_type_ids"][0]).states
    pooled = reference.pool(written, states)
    if task := task_of(trained):
        head = loading.loaded(task.make_head(written.config), written, "head")
        states, pooled = (tf.constant(x[None], tf.float32) for x in (states, pooled))
        found = head.logits(Features(states, pooled, tokens.sequence_ids), lambda x: x)
        expected = task.load_model(trained)(tokens)
    else:
        nsp = reference.dense(written, "nsp", pooled)
        found, positions = (
            np.append(reference.mlm_logits(written, states), nsp),
            tokens.position_ids,
        )
        model = loading.load_pretraining_model(trained)
        expected = np.append(*model(tokens, positions, positions[:, :1]))
    checks.check_close(found, expected, "Hugging Face")
