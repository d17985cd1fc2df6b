"""The files in which sentence-transformers states a model's pooling, normalization and length."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertpre import storage
from bertpre.errors import UserError

MODULES, LENGTH, POOLING = "modules.json", "sentence_bert_config.json", "1_Pooling/config.json"
_MODES = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens"}


def read_options(folder: Path) -> dict[str, Any]:
    """`pooling` and `normalize`; empty for any other model. A pooling that we lack is "other"."""
    if not (folder / MODULES).exists() or not (folder / POOLING).exists():
        return {}
    try:
        modules = json.loads((folder / MODULES).read_text("utf-8"))
        kinds = {module["type"].rpartition(".")[2] for module in modules}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{folder / MODULES} is not a list of modules. Restore it.") from None
    stated = storage.read_json(folder / POOLING, "Restore it.")
    modes = [k.removeprefix("pooling_mode_") for k, v in stated.items() if "_mode_" in k and v]
    pooling = stated.get("pooling_mode") or next((k for k, v in _MODES.items() if modes == [v]), "")
    is_known = pooling in list(_MODES) and kinds <= {"Transformer", "Pooling", "Normalize"}
    return {"pooling": pooling if is_known else "other", "normalize": "Normalize" in kinds}


def read_length(folder: Path) -> int | None:
    path = folder / LENGTH
    return storage.read_json(path, "Restore it.").get("max_seq_length") if path.exists() else None


def write_files(folder: Path, options: Mapping[str, Any], hidden_size: int, length: int) -> None:
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    if options["normalize"]:
        paths["Normalize"] = "2_Normalize"
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, (kind, path) in enumerate(paths.items())
    ]
    pooling = {f"pooling_mode_{mode}": name == options["pooling"] for name, mode in _MODES.items()}
    (folder / POOLING).parent.mkdir()
    for name, content in [
        (MODULES, modules),
        (LENGTH, {"max_seq_length": length, "do_lower_case": False}),
        (POOLING, {"word_embedding_dimension": hidden_size, **pooling}),
    ]:
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
