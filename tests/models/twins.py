"""One model in transformers and in bertpre, and inputs for both."""

import numpy as np
import torch
import transformers

from bertpre.models import ARCHITECTURES
from bertpre.models.architecture import Tokens

SIZES = {"vocab_size": 50, "hidden_size": 20, "num_hidden_layers": 2, "num_attention_heads": 5}
SIZES |= {"intermediate_size": 24, "max_position_embeddings": 48}
_OF_A_FAMILY = {
    "distilbert": {"hidden_dim": 24},
    "electra": {"embedding_size": 12},
    "modernbert": dict.fromkeys(["pad_token_id", "cls_token_id", "sep_token_id"], 0)
    | dict.fromkeys(["bos_token_id", "eos_token_id"], 0)
    | {"local_attention": 8, "num_hidden_layers": 4},
    "roberta": {"type_vocab_size": 1},
}


def twins(kind="", family="bert", **settings):
    """Our architecture, its weights, and transformers' `AutoModel<kind>`.

    The weights are large enough for every part to matter.
    """
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **SIZES | _OF_A_FAMILY.get(family, {}) | settings
    )
    auto = getattr(transformers, f"AutoModel{kind}")
    theirs = auto.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    ours, stated = ARCHITECTURES[family], config.to_dict()
    stated["architectures"] = [type(theirs).__name__]
    model = ours.of(ours.read_config(stated))
    stored = {name: x.numpy() for name, x in theirs.state_dict().items()}
    return model, model.read_weights(stored, stated), theirs


def two_pairs():
    """Of 12 tokens, and of 7 with padding."""
    ids = np.random.default_rng(0).integers(9, 50, (2, 12))
    places = np.tile(np.arange(12), (2, 1))
    return Tokens(*np.int32([ids, places > 4, places, places < [[12], [7]]]))


def their_outputs(theirs, model, tokens, **options):
    inputs = tokens.for_transformers(model.input_names)
    with torch.no_grad():
        return theirs(**{name: torch.tensor(x).long() for name, x in inputs.items()}, **options)


def one_pair_a_row(batch):
    """The plain padded inputs of transformers for the pairs in any batch."""
    rows = []
    for row, slot in np.ndindex(len(batch.token_ids), batch.sequence_ids.max()):
        if (here := batch.sequence_ids[row] == slot + 1).any():
            labels, real = np.full(len(here), -100), batch.mlm_weights[row] > 0
            labels[batch.mlm_positions[row, real]] = batch.mlm_targets[row, real]
            fields = [
                (batch.token_ids[row], 0),
                (here, 0),
                (batch.type_ids[row], 0),
                (labels, -100),
            ]
            padded = [
                np.pad(x[here].astype(int), (0, (~here).sum()), constant_values=v)
                for x, v in fields
            ]
            has_label = batch.nsp_weights[row, slot : slot + 1].any()
            rows.append([*padded, batch.nsp_labels[row, slot] if has_label else -100])
    names = ["input_ids", "attention_mask", "token_type_ids", "labels", "next_sentence_label"]
    return {
        name: torch.tensor(np.array(x)).long()
        for name, x in zip(names, zip(*rows, strict=True), strict=True)
    }
