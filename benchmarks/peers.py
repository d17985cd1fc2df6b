"""The PyTorch peers, and the judge that scores any of them, or our export, on held-out text."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from torch.nn import functional

from bertpre.config import ExamplesConfig
from bertpre.dataset.batches import Batches, PretrainingBatch, evaluation_batches
from bertpre.dataset.store import Text
from bertpre.models.architecture import Architecture
from bertpre.vocab import Tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Step = Callable[[float], int]  # takes a learning rate, trains on a batch, counts its real tokens


def new_model(architecture: Architecture, dropout: float) -> Any:
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(**dataclasses.asdict(architecture) | rates)
    return transformers.BertForPreTraining(config).to(DEVICE)


def new_modernbert(architecture: Architecture, tokenizer: Tokenizer) -> Any:
    """Of our size: its gated feed-forward has three matrices, so it is three quarters as wide."""
    special = tokenizer.special
    config = transformers.ModernBertConfig(
        vocab_size=architecture.vocab_size,
        hidden_size=architecture.hidden_size,
        num_hidden_layers=architecture.num_hidden_layers,
        num_attention_heads=architecture.num_attention_heads,
        intermediate_size=architecture.intermediate_size * 3 // 4,
        sparse_prediction=True,
        pad_token_id=special.pad,
        **dict.fromkeys(["bos_token_id", "cls_token_id"], special.cls),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], special.sep),
    )
    return transformers.ModernBertForMaskedLM(config).to(DEVICE)


def modernbert_step(
    model: Any, batches: Iterator[PretrainingBatch], precision: str = "float32"
) -> Step:
    """With logits at masked positions only, on batches that are already masked."""
    update = updater(model, precision)

    def step(learning_rate: float) -> int:
        batch = _tensors(next(batches))
        labels, real = torch.full_like(batch.token_ids, -100), batch.mlm_weights > 0
        labels[real.nonzero()[:, 0], batch.mlm_positions[real]] = batch.mlm_targets[real]
        with autocast(precision):
            loss = model.train()(batch.token_ids, batch.sequence_ids, labels=labels).loss
        update(loss, learning_rate)
        return int(batch.sequence_ids.sum())

    return step


def padded_batches(
    text: Text, tokenizer: Tokenizer, examples: ExamplesConfig, size: int
) -> Iterator[PretrainingBatch]:
    """One pair a row. Pairs run to the row's end where they can, as Google's builder makes them."""
    batches = Batches(text, tokenizer, dataclasses.replace(examples, pack=False), seed=0)
    batches.epochs.layout = batches.epochs.layout._replace(whole_sentences=False)
    return (batches.rows(first, size) for first in itertools.count(0, size))


def autocast(precision: str) -> Any:
    if precision == "float32":
        return contextlib.nullcontext()
    return torch.autocast(DEVICE, getattr(torch, precision))


def updater(model: Any, precision: str = "float32") -> Callable[[torch.Tensor, float], None]:
    """What transformers' Trainer does by default: fused AdamW after clipping at 1."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    scaler = torch.amp.GradScaler(DEVICE, enabled=precision == "float16")

    def update(loss: torch.Tensor, learning_rate: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return update


def stock_step(
    model: Any,
    batches: Iterator[PretrainingBatch],
    tokenizer: Tokenizer,
    precision: str = "float32",
) -> Step:
    """BertForPreTraining with transformers' collator, which masks and pads."""
    names = {
        f"{role}_token": tokenizer.tokens[i] for role, i in tokenizer.special._asdict().items()
    }
    engine = tokenizers.Tokenizer.from_str(tokenizer.spec)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=engine, **names)
    wrapped.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    collate = transformers.DataCollatorForLanguageModeling(wrapped, mlm_probability=0.15)
    update = updater(model, precision)

    def step(learning_rate: float) -> int:
        batch = next(batches)
        ids, lengths = batch.token_ids.copy(), (batch.sequence_ids > 0).sum(axis=1)
        real = batch.mlm_weights > 0
        ids[np.nonzero(real)[0], batch.mlm_positions[real]] = batch.mlm_targets[real]
        examples = [
            {
                "input_ids": ids[row, :length].tolist(),
                "token_type_ids": batch.type_ids[row, :length].tolist(),
                "special_tokens_mask": (~tokenizer.is_ordinary[ids[row, :length]]).tolist(),
                "next_sentence_label": int(batch.nsp_labels[row, 0]),
            }
            for row, length in enumerate(lengths)
        ]
        model.train()
        with autocast(precision):
            loss = model(**collate(examples).to(DEVICE)).loss
        update(loss, learning_rate)
        return int(lengths.sum())

    return step


def _logits(model: Any, batch: PretrainingBatch) -> tuple[torch.Tensor, torch.Tensor]:
    """MLM logits at the masked positions only, and NSP logits."""
    if isinstance(model, transformers.ModernBertForMaskedLM):  # which has no NSP head
        states = model.model(batch.token_ids, batch.sequence_ids).last_hidden_state
        read = torch.take_along_dim(states, batch.mlm_positions[..., None], dim=1).flatten(0, 1)
        return model.decoder(model.head(read)), states.new_zeros(len(states), 2)
    output = model.bert(batch.token_ids, batch.sequence_ids, batch.type_ids)
    read = torch.take_along_dim(output.last_hidden_state, batch.mlm_positions[..., None], dim=1)
    return model.cls(read.flatten(0, 1), output.pooler_output)


def _mean(values: torch.Tensor, weights: Any) -> torch.Tensor:
    return (values * weights.flatten()).sum() / weights.sum().clamp(min=1)


def _tensors(batch: PretrainingBatch) -> Any:
    tensors = (torch.from_numpy(np.ascontiguousarray(field)).to(DEVICE) for field in batch)
    return PretrainingBatch._make(x if x.is_floating_point() else x.long() for x in tensors)


def tuned_step(
    model: Any, batches: Iterator[PretrainingBatch], compiled: bool, precision: str = "float32"
) -> Step:
    """Logits at masked positions only, on batches that are already masked."""

    def loss_of(batch: Any) -> torch.Tensor:
        mlm, nsp = _logits(model, batch)
        mlm = functional.cross_entropy(mlm, batch.mlm_targets.flatten(), reduction="none")
        nsp = functional.cross_entropy(nsp, batch.nsp_labels.flatten(), reduction="none")
        return _mean(mlm, batch.mlm_weights) + _mean(nsp, batch.nsp_weights)

    forward = torch.compile(loss_of) if compiled else loss_of
    update = updater(model, precision)

    def step(learning_rate: float) -> int:
        batch = next(batches)
        with autocast(precision):
            loss = forward(_tensors(batch))
        update(loss, learning_rate)
        return int((batch.sequence_ids > 0).sum())

    return step


@torch.no_grad()
def judge(model: Any, text: Text, tokenizer: Tokenizer, length: int) -> dict[str, float]:
    """Held-out MLM loss and NSP accuracy, on the first 2,048 padded pairs."""
    model.eval()
    loss = targets = right = pairs = 0.0
    heldout = evaluation_batches(text, tokenizer, "mlm_nsp", length, pack=False)
    for batch in map(_tensors, heldout.one_pass(32, most_rows=2048)):
        mlm, nsp = _logits(model, batch)
        losses = functional.cross_entropy(mlm, batch.mlm_targets.flatten(), reduction="none")
        loss += float(losses @ batch.mlm_weights.flatten())
        right += float((nsp.argmax(1) == batch.nsp_labels[:, 0]).float() @ batch.nsp_weights[:, 0])
        targets += float(batch.mlm_weights.sum())
        pairs += float(batch.nsp_weights.sum())
    return {"mlm_loss": loss / targets, "nsp_accuracy": right / pairs}
