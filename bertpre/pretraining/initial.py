"""The initial weights of a run from scratch, and which weights are held still at first."""

import numpy as np

from bertpre.config import Config
from bertpre.config.resolve import Resolved
from bertpre.dataset.batches import log_frequencies
from bertpre.dataset.store import Store
from bertpre.models import bert_init, modernbert_init
from bertpre.models.architecture import BOW_HEAD, Weights
from bertpre.models.modernbert import ModernBert
from bertpre.train.optimizers import GradientTransform, freezing, training_first

_BOW_GAIN = 0.3


def new_weights(resolved: Resolved[Config], store: Store) -> Weights:
    """For a run from scratch."""
    weights, hidden = _model_weights(resolved, store), resolved.model.hidden_size
    if resolved.config.examples.bow_loss_weight:
        weights[f"{BOW_HEAD}.weight"] = _BOW_GAIN * np.eye(hidden, dtype=np.float32)
    return weights


def _model_weights(resolved: Resolved[Config], store: Store) -> Weights:
    config, model, frequencies = resolved.config, resolved.model, log_frequencies(store.counts)
    shapes, seed = model.encoder_shapes() | model.pretraining_shapes(), config.training.random_seed
    is_classic, text = config.model.recipe == "classic", (store.train.tokens, store.counts)
    if isinstance(model, ModernBert):
        if is_classic:
            return modernbert_init.classic_weights(shapes, model, seed)
        weights = modernbert_init.local_attention_weights(shapes, model, frequencies, seed)
        if config.model.cooccurrence_init:
            modernbert_init.add_cooccurrence(weights, model, *text, seed)
        return weights
    if is_classic:
        return bert_init.classic_weights(shapes, model.initializer_range, seed)
    weights = bert_init.local_attention_weights(shapes, model, frequencies, seed)
    if config.model.cooccurrence_init:
        bert_init.add_cooccurrence(weights, model, *text, seed)
    if _matches_words(resolved):
        bert_init.add_word_matching(weights, model, frequencies)
        if config.model.cooccurrence_init:
            bert_init.pass_topics_on(weights, model, *text)
    return weights


def gradient_transform(
    resolved: Resolved[Config], has_new_tokens: bool
) -> GradientTransform | None:
    config, model = resolved.config, resolved.model
    if _matches_words(resolved):
        return freezing(bert_init.frozen_units(model), bert_init.FROZEN_STEPS)
    if has_new_tokens:
        # The new embeddings adapt to the layers, before the layers could adapt to rough ones.
        tables = (model.token_table, model.output_bias)
        return training_first(tables, config.optimization.num_warmup_steps)
    return None


def _matches_words(resolved: Resolved[Config]) -> bool:
    asked, objective = resolved.config.model, resolved.config.examples.objective
    is_new = asked.recipe == "fast" and not asked.init_checkpoint
    is_wanted = asked.word_matching and objective == "mlm_nsp"
    return is_new and is_wanted and bert_init.can_match_words(resolved.model)
