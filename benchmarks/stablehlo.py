"""Runs through JAX what `gpu_export` wrote. It needs neither TensorFlow nor bertpre's own needs."""

import gzip
import json
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jaxlib.mlir import ir

Values = dict[str, Any]  # arrays by their names, such as weights/NAME and batch/token_ids

jax.config.update("jax_enable_x64", True)  # the step's number has 64 bits


def module_of(stored: dict[str, Any]) -> Any:
    """In which a variable's new value takes the place of its old one, as in TensorFlow."""
    names, outputs = list(stored["inputs"]), stored["outputs"]

    def in_place(argument: re.Match[str]) -> str:
        if (name := names[int(argument[1])]) not in outputs:
            return argument[0]
        return f"{argument[0]} {{tf.aliasing_output = {outputs.index(name)} : i32}}"

    before, main, rest = re.split(r"(@main\(.*)", stored["stablehlo"], maxsplit=1)
    text = before + re.sub(r"%arg(\d+): tensor<\w+>", in_place, main) + rest
    text = re.sub(r", result_tilings = \[[][, ]*\]", "", text)  # empty, and too new for the plugin
    # TensorFlow leaves copies that StableHLO lacks. A conversion to the same type does as well.
    with mlir.make_ir_context():
        return ir.Module.parse(re.sub(r"(?<![\w.])mhlo\.copy\b", "stablehlo.convert", text))


class Program:
    """One compiled function. It reads its inputs from `values`, and puts its outputs there."""

    def __init__(self, path: Path) -> None:
        stored = json.loads(gzip.decompress(path.read_bytes()))
        self.inputs, self._outputs = stored["inputs"], stored["outputs"]
        device, module = jax.devices()[0], module_of(stored)
        with module.context:
            self.executable = device.client.compile_and_load(
                module, xla_client.DeviceList((device,)), compiler.get_compile_options(1, 1)
            )

    def __call__(self, values: Values) -> None:
        for name in self.inputs.keys() - values.keys():  # such as the optimizer's moments
            values[name] = jax.device_put(np.zeros(*self.inputs[name]))
        results = self.executable.execute([values[name] for name in self.inputs])
        values.update(zip(self._outputs, results, strict=True))


def under(prefix: str, values: Values) -> Values:
    return {
        k.removeprefix(f"{prefix}/"): v for k, v in values.items() if k.startswith(prefix + "/")
    }
