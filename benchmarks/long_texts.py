"""Published models on one long text, beside transformers: the outputs' error, and peak memory."""

import argparse
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np

import bertpre
from benchmarks import common
from bertpre.cli.process import load_tensorflow
from bertpre.models.architecture import Tokens
from bertpre.models.numpy_ops import NumpyOps
from bertpre.pretrained import open_model

_MODELS = ["answerdotai/ModernBERT-base", "ibm-granite/granite-embedding-small-english-r2"]


def compare(name: str, text: str, length: int) -> None:
    import torch
    import transformers

    from bertpre.models.tensorflow_ops import Network

    pretrained = open_model(name)
    model, has_logits = pretrained.architecture, pretrained.has_mlm_head
    kind = transformers.AutoModelForMaskedLM if has_logits else transformers.AutoModel
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(text, truncation=True, max_length=length, return_tensors="pt")
    with torch.no_grad():
        theirs, eager = (
            kind.from_pretrained(name, dtype=torch.float32, attn_implementation=attention)(
                **inputs, output_hidden_states=True
            )
            for attention in ("sdpa", "eager")
        )
    ids = inputs["input_ids"].numpy().astype(np.int32)
    same = (pretrained.tokenizer.encode_texts([text]).ids[: length - 2] == ids[0, 1:-1]).all()
    tokens = Tokens(ids, 0 * ids, np.indices(ids.shape, np.int32)[1], 0 * ids + 1)
    ops, network = (
        NumpyOps(pretrained.weights),
        Network.of(model.encoder_shapes(), pretrained.weights),
    )
    for back_end, states in [
        ("NumPy", model.encode(ops, tokens)),
        ("TensorFlow", network.function(model.encode, compiled=False)(tokens)),
        ("XLA", network.function(model.encode, compiled=True)(tokens)),
        ("transformers' eager attention", eager.hidden_states[-1].numpy()),
    ]:
        errors = [f"{np.abs(states - theirs.hidden_states[-1].numpy()).max():.1e}", ""]
        if has_logits:
            logits = ops.decode(model.token_table, model.output_bias, model.transform(ops, states))
            errors[1] = f"{np.abs(logits - theirs.logits.numpy()).max():.1e}"
        common.print_row([name, back_end, ids.size, "same" if same else "DIFFER", *errors])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input_file", type=Path, required=True, help="its start is the text")
    parser.add_argument("--models", nargs="+", default=_MODELS)
    parser.add_argument("--length", type=int, default=1000)
    parser.add_argument("--memory", action="store_true", help="only that, of the last model")
    options = parser.parse_args()
    text = options.input_file.read_text("utf-8")[:100_000]
    load_tensorflow(verbose=False)
    if options.memory:  # in a process of its own, since the peak never falls
        bertpre.load(options.models[-1]).embed([text])
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"\nEmbedding as much as {options.models[-1]} reads peaks at {peak / 1e9:.2f} GB.")
        return
    subprocess.run(
        [sys.executable, "-m", "benchmarks.long_texts", *sys.argv[1:], "--memory"], check=True
    )
    common.print_table(["model", "back end", "tokens", "ids", "error of states", "of logits"], [])
    for name in options.models:
        compare(name, text[: 10 * options.length], options.length)


if __name__ == "__main__":
    main()
