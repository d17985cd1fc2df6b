"""Figures in words, for the progress bar and for the lines between."""

from collections.abc import Mapping
from typing import Any

_FORMS = {
    "mlm_loss": "MLM loss {:.3f}",
    "frequency_loss": "(by frequency {:.3f})",
    "mlm_accuracy": "acc {:.1%}",
    "nsp_loss": "| NSP loss {:.3f}",
    "nsp_accuracy": "acc {:.1%}",
    "loss": "loss {:.4f}",
    "accuracy": "accuracy {:.1%}",
    "macro_f1": "macro-F1 {:.1%}",
    "pearson": "Pearson {:.3f}",
    "spearman": "Spearman {:.3f}",
    "mse": "MSE {:.4g}",
    "tokens_per_second": "| {:,.0f} tokens/s",
}


def in_words(record: Mapping[str, Any]) -> str:
    known = (name for name in _FORMS if record.get(name) is not None)
    return " ".join(_FORMS[name].format(record[name]) for name in known)


def in_prose(record: Mapping[str, Any]) -> str:
    return in_words(record).replace(" |", ";")
