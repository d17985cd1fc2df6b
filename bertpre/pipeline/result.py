"""What a run gives back."""

import dataclasses
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Result:
    output_dir: Path
    export_dir: Path | None  # None on a worker that is not the chief
    step: int
    metrics: dict[str, Any]  # held out: `mlm_loss`, `frequency_loss`, ... or as in results.json
