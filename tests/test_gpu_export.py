import gzip
import json
import re

import numpy as np
import pytest

from benchmarks import gpu_export

pytestmark = pytest.mark.compiled


def test_an_exported_step_names_each_argument_and_result_of_its_stablehlo(run, tokenizer, tmp_path):
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_seq_length": 16}
    gpu_export.write_case(
        tmp_path, gpu_export.TIMED["base-128"] | gpu_export._STAND_IN | sizes, run, 0
    )
    for name in ("plain", "fused", "update"):
        stored = json.loads(gzip.decompress((tmp_path / f"{name}.gz").read_bytes()))
        signature = re.search(r"@main\((.*)\) -> \((.*)\) \{", stored["stablehlo"])
        arguments, results = (re.findall(r"tensor<((?:\d+x)*)", x) for x in signature.groups())
        shapes = {k: "".join(f"{n}x" for n in shape) for k, (shape, _) in stored["inputs"].items()}
        assert arguments == list(shapes.values())
        of_weights = (x.replace("gradients/", "weights/") for x in stored["outputs"])
        assert results == [shapes.get(x, "") for x in of_weights]
        assert ("__cudnn$fmha" in stored["stablehlo"]) == (name == "fused")
    assert np.load(tmp_path / "arrays.npz")["steps/batch/token_ids"].shape == (4, 2, 16)
