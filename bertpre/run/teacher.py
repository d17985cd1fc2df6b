"""A distillation run's own copy of its teacher, so that it resumes without the starting model."""

import dataclasses
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy

from bertpre import storage
from bertpre.config import BertConfig
from bertpre.errors import UserError
from bertpre.run.checkpoints import Arrays

FORMAT_VERSION = 1
_RECORD, _WEIGHTS, _SPELLINGS = "record.json", "model.safetensors", "spellings.safetensors"


@dataclasses.dataclass(frozen=True)
class Teacher:
    """The full encoder. Its token table has only the rows that the run's text needs."""

    config: BertConfig
    weights: Arrays  # under Hugging Face's names for a BERT
    spelling_rows: np.ndarray  # the rows that spell each of the student's tokens, end to end
    spelling_lengths: np.ndarray  # [the student's vocabulary]
    shares_tokens: bool  # with the student, whose token table then needs no training
    lends_mlm_head: bool  # which fits the student too, since it reads the same states

    def save(self, folder: Path) -> str:
        """Returns the hash of its weights."""
        if folder.exists() and not (folder / _RECORD).exists():
            raise UserError(
                f"{folder} is where this run keeps its teacher, but it holds something else. "
                "Move it, or choose another --output_dir."
            )
        with storage.new_folder(folder) as building:
            safetensors.numpy.save_file(self.weights, building / _WEIGHTS)
            spellings = {"rows": self.spelling_rows, "lengths": self.spelling_lengths}
            safetensors.numpy.save_file(spellings, building / _SPELLINGS)
            hashes = storage.hash_files(building)
            fields = {
                "model": dataclasses.asdict(self.config),
                "shares_tokens": self.shares_tokens,
                "lends_mlm_head": self.lends_mlm_head,
                "files": hashes,
            }
            storage.write_record(building / _RECORD, FORMAT_VERSION, fields)
        return hashes[_WEIGHTS]

    @classmethod
    def read(cls, folder: Path, weights_sha256: str) -> Self:
        fix = "The run distils from it, so restore it to train further, or use a new --output_dir."
        record = storage.read_record(folder / _RECORD, FORMAT_VERSION, fix)
        if changed := storage.first_changed(folder, record["files"] | {_WEIGHTS: weights_sha256}):
            raise UserError(f"{changed} is missing, truncated or altered. {fix}")
        spellings = safetensors.numpy.load_file(folder / _SPELLINGS)
        return cls(
            BertConfig(**record["model"]),
            safetensors.numpy.load_file(folder / _WEIGHTS),
            spellings["rows"],
            spellings["lengths"],
            record["shares_tokens"],
            record["lends_mlm_head"],
        )
