"""Writes the folder that transformers loads as stock BERT."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bertpre.export import building
from bertpre.export.card import model_card
from bertpre.export.reading import CONFIG, PROBLEM_TYPES, WEIGHTS, read_folder
from bertpre.export.reference import reference_logits
from bertpre.export.saved import Saved
from bertpre.model.encoder import Tokens


def write_huggingface(saved: Saved, folder: Path, facts: dict[str, Any]) -> None:
    config = json.dumps(bert_config(saved), indent=2, ensure_ascii=False)
    (folder / CONFIG).write_text(config + "\n", encoding="utf-8")
    (folder / WEIGHTS).write_bytes(safetensors.numpy.save(saved.weights, {"format": "pt"}))
    (folder / "README.md").write_text(model_card(saved, facts), encoding="utf-8")

    inputs = {name: array[:1] for name, array in building.probe(saved).items()}
    written = dataclasses.replace(read_folder(folder, str(folder)), task_head=saved.task_head)
    found = reference_logits(written, inputs["input_ids"][0], inputs["token_type_ids"][0])
    building.check_close(found, _logits(saved, Tokens.padded(*inputs.values())), "Hugging Face")


def bert_config(saved: Saved) -> dict[str, Any]:
    config: dict[str, Any] = {
        "architectures": ["BertForPreTraining"],
        "model_type": "bert",
        **dataclasses.asdict(building.for_fine_tuning(saved.shape)),
        "pad_token_id": saved.tokenizer.special.pad,
        "tie_word_embeddings": True,
    }
    if head := saved.task_head:
        config["architectures"] = [
            "BertModel" if head.head == "cnn" else "BertForSequenceClassification"
        ]
        config["problem_type"] = PROBLEM_TYPES[head.task]
        config["id2label"] = dict(enumerate(head.labels))
        config["label2id"] = {label: index for index, label in enumerate(head.labels)}
    return config


def _logits(saved: Saved, tokens: Tokens) -> np.ndarray:
    if saved.task_head:
        return np.ravel(building.build_classifier(saved)(tokens))
    positions = tokens.position_ids
    return np.append(*building.build_pretraining_model(saved)(tokens, positions, positions[:, :1]))
