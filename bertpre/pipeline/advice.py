"""Says before training how a starting model fits the budget and the text. No TensorFlow."""

import logging
import math
from collections.abc import Sequence

from bertpre.config import BertConfig
from bertpre.config.hardware import Hardware, Workload
from bertpre.config.resolved import Budget, Finetuning
from bertpre.pretrained.handle import PretrainedModel
from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)

SAMPLED_TEXTS = 500
_FEWEST_STEPS, _MANY_MINUTES = 200, 120
# Of UTF-8, which compares across scripts. A vocabulary made for the text gives about 4.
_FEWEST_BYTES_PER_TOKEN, _MOST_UNKNOWN = 2.5, 0.02
_USUAL_VOCABULARY, _LARGE_VOCABULARY = 16384, 100_000


def advise_finetuning(
    start: PretrainedModel,
    config: Finetuning,
    columns: Sequence[Sequence[str]],
    examples: int,
    hardware: Hardware,
) -> None:
    """`columns` hold the texts of the training file."""
    rows = range(0, len(columns[0]), math.ceil(len(columns[0]) / SAMPLED_TEXTS))
    texts = [" ".join(column[row] for column in columns) for row in rows]
    warn_if_split_badly(start, texts, is_finetuning=True)
    usual = math.ceil(start.tokenizer.encode_texts(texts).lengths.mean()) + 2
    step = config.step._replace(length=min(usual, config.step.length))
    steps_in_epoch = math.ceil(examples / step.batch_size)
    warn_if_too_large(start.name, step, config.training.budget, steps_in_epoch, hardware)


def warn_if_too_large(
    name: str, step: Workload, budget: Budget, steps_in_epoch: float, hardware: Hardware
) -> None:
    """Too large means few steps in the minutes given or, with none given, hours of training."""
    model, speed = step.model, hardware.steps_per_minute(step)
    wanted, possible = budget.last_step(steps_in_epoch), budget.minutes * speed
    if possible < min(wanted, _FEWEST_STEPS, 3 * steps_in_epoch):
        problem = (
            f"is large for --max_minutes={budget.minutes:g}, which allows about "
            f"{math.ceil(possible):,} steps here ({possible / steps_in_epoch:.2g} epochs)"
        )
        fixes = ["give it more minutes"]
    elif math.isinf(budget.minutes) and wanted / speed > _MANY_MINUTES:
        problem = f"needs about {wanted / speed / 60:,.0f} hours here for {wanted:,.0f} steps"
        fixes = ["set --max_minutes"]
    else:
        return
    if model.num_hidden_layers > 4:
        fewer = max(3, model.num_hidden_layers // 3)
        fixes.append(f"keep fewer layers with --num_hidden_layers={fewer}")
    if model.vocab_size > _LARGE_VOCABULARY:
        fixes.append(
            f"shrink its token table with `bertpre pretrain --vocab_size={_USUAL_VOCABULARY}`"
        )
    log.warning(
        "%s %s. You can %s, or start from a smaller model.", name, problem, ", ".join(fixes)
    )


def warn_if_split_badly(
    start: PretrainedModel, texts: Sequence[str], is_finetuning: bool = False
) -> None:
    ids = start.tokenizer.encode_texts(texts).ids
    if not len(ids):
        return
    bytes_per_token = sum(len(text.encode(errors="replace")) + 1 for text in texts) / len(ids)
    if (unknown := (ids == start.tokenizer.special.unk).mean()) > _MOST_UNKNOWN:
        problem = f"{unknown:.0%} of the tokens are unknown to it"
        fix = "Start from a model that knows this language, such as a multilingual one."
    elif bytes_per_token < _FEWEST_BYTES_PER_TOKEN:
        problem = (
            f"{_tokens_per_word(start.tokenizer, texts):.1f} tokens a word and "
            f"{bytes_per_token:.1f} bytes a token, where 4 bytes are usual"
        )
        flags = f"--vocab_size={_USUAL_VOCABULARY}"
        if is_finetuning:
            flags = f"`bertpre pretrain --init_checkpoint={start.name} {flags}` first"
        fix = f"Learn a vocabulary for it with {flags}, or start from a model of this language."
    else:
        return
    log.warning("%s splits this text badly: %s. %s", start.name, problem, fix)


def announce_change(
    start: PretrainedModel, model: BertConfig, tokenizer: Tokenizer, texts: Sequence[str]
) -> None:
    """What a cut or a new vocabulary changes. The speed is that of the layers' arithmetic."""
    before, after = (_tokens_per_word(x, texts) for x in (start.tokenizer, tokenizer))
    speedup = before * start.config.num_hidden_layers / (after * model.num_hidden_layers)
    old = start.config
    log.info(
        "From %s to this model: %d to %d layers, %s to %s tokens in the vocabulary, %s to %s "
        "parameters in the encoder, and %.2f to %.2f tokens a word. By its arithmetic, it reads "
        "this text %.1f times as fast.",
        start.name, old.num_hidden_layers, model.num_hidden_layers, f"{len(start.tokenizer):,}",
        f"{len(tokenizer):,}", f"{old.encoder_parameters:,}", f"{model.encoder_parameters:,}",
        before, after, speedup,
    )  # fmt: skip


def _tokens_per_word(tokenizer: Tokenizer, texts: Sequence[str]) -> float:
    words = sum(len(text.split()) for text in texts)
    return max(1, len(tokenizer.encode_texts(texts).ids)) / max(1, words)
