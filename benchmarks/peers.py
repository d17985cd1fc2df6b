"""The PyTorch peers. They import no more of bertpre than a machine without its needs can."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers
import torch
import transformers
from torch.nn import functional

from bertpre.models.architecture import Architecture

if TYPE_CHECKING:
    from bertpre.dataset.batches import PretrainingBatch
    from bertpre.vocab import Tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Step = Callable[[float], int]  # takes a learning rate, trains on a batch, counts its real tokens


def new_model(architecture: Architecture, dropout: float) -> Any:
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(**dataclasses.asdict(architecture) | rates)
    return transformers.BertForPreTraining(config).to(DEVICE)


def twin(architecture: Architecture, attention: str = "sdpa") -> Any:
    """The same model in transformers, without the biases that our initial weights add."""
    special = types.SimpleNamespace(pad=0, cls=2, sep=3)
    stated = architecture.write_config(special) | {
        "attention_bias": False,
        "classifier_bias": False,
    }
    config = transformers.AutoConfig.for_model(architecture.model_type, **stated)
    kind = "AutoModelForPreTraining" if architecture.has_nsp_head else "AutoModelForMaskedLM"
    return getattr(transformers, kind).from_config(config, attn_implementation=attention).to(DEVICE)


def new_modernbert(architecture: Architecture, tokenizer: Tokenizer) -> Any:
    """Of our size. Its feed-forward has three matrices, so it is three quarters of a BERT's."""
    special, inner = tokenizer.special, architecture.intermediate_size
    config = transformers.ModernBertConfig(
        vocab_size=architecture.vocab_size,
        hidden_size=architecture.hidden_size,
        num_hidden_layers=architecture.num_hidden_layers,
        num_attention_heads=architecture.num_attention_heads,
        intermediate_size=inner if architecture.is_gated else inner * 3 // 4,
        sparse_prediction=True,
        pad_token_id=special.pad,
        **dict.fromkeys(["bos_token_id", "cls_token_id"], special.cls),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], special.sep),
    )
    return transformers.ModernBertForMaskedLM(config).to(DEVICE)


def modernbert_step(
    model: Any, batches: Iterator[PretrainingBatch], precision: str = "float32", muon: bool = False
) -> Step:
    """With logits at masked positions only, on batches that are already masked.

    It reads a packed row as one text.
    """
    update = updater(model, precision, muon)

    def step(learning_rate: float) -> int:
        batch = tensors(next(batches)._asdict())
        labels, real = torch.full_like(batch.token_ids, -100), batch.mlm_weights > 0
        labels[real.nonzero()[:, 0], batch.mlm_positions[real]] = batch.mlm_targets[real]
        mask = batch.sequence_ids.clamp(max=1)
        with autocast(precision):
            loss = model.train()(batch.token_ids, mask, labels=labels).loss
        update(loss, learning_rate)
        return int(mask.sum())

    return step


def autocast(precision: str) -> Any:
    if precision == "float32":
        return contextlib.nullcontext()
    return torch.autocast(DEVICE, getattr(torch, precision))


def updater(
    model: Any, precision: str = "float32", muon: bool = False
) -> Callable[[torch.Tensor, float], None]:
    """What transformers' Trainer does by default: fused AdamW after clipping at 1.

    With `muon`, PyTorch's Muon takes the matrices other than the token table, at AdamW's scale.
    """
    named = dict(model.named_parameters())
    hidden = [name for name, p in named.items() if muon and p.ndim > 1 and "embeddings" not in name]
    matrices = [named.pop(name) for name in hidden]
    groups = [
        {"params": [p for p in named.values() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in named.values() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizers: list[Any] = [torch.optim.AdamW(groups, fused=True)]
    if muon:
        optimizers += [
            torch.optim.Muon(matrices, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
        ]
    scaler = torch.amp.GradScaler(DEVICE, enabled=precision == "float16")

    def update(loss: torch.Tensor, learning_rate: float) -> None:
        scaler.scale(loss).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()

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


def masked_logits(model: Any, batch: PretrainingBatch) -> tuple[torch.Tensor, torch.Tensor]:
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


def tensors(batch: dict[str, np.ndarray]) -> Any:
    moved = {k: torch.from_numpy(np.ascontiguousarray(v)).to(DEVICE) for k, v in batch.items()}
    return types.SimpleNamespace(
        **{name: x if x.is_floating_point() else x.long() for name, x in moved.items()}
    )


def tuned_update(model: Any, compiled: bool, precision: str) -> Callable[[Any, float], None]:
    """Logits at masked positions only, on `tensors` that are already masked."""

    def loss_of(batch: Any) -> torch.Tensor:
        mlm, nsp = masked_logits(model, batch)
        mlm = functional.cross_entropy(mlm, batch.mlm_targets.flatten(), reduction="none")
        nsp = functional.cross_entropy(nsp, batch.nsp_labels.flatten(), reduction="none")
        return _mean(mlm, batch.mlm_weights) + _mean(nsp, batch.nsp_weights)

    forward = torch.compile(loss_of) if compiled else loss_of
    update = updater(model, precision)

    def train(batch: Any, learning_rate: float) -> None:
        with autocast(precision):
            loss = forward(batch)
        update(loss, learning_rate)

    return train


def tuned_step(
    model: Any, batches: Iterator[PretrainingBatch], compiled: bool, precision: str = "float32"
) -> Step:
    train = tuned_update(model, compiled, precision)

    def step(learning_rate: float) -> int:
        batch = next(batches)
        train(tensors(batch._asdict()), learning_rate)
        return int((batch.sequence_ids > 0).sum())

    return step
