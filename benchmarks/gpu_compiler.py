"""Compiles StableHLO for a GPU that is not there, and prints its costs as JSON.

It needs JAX's CUDA build and nothing of bertpre, so it runs in an environment of its own.
"""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Card(NamedTuple):
    """From NVIDIA's data sheets and the CUDA programming guide."""

    capability: tuple[int, int]
    cores: int  # streaming multiprocessors
    lanes: int  # float32 units in each
    threads: int  # resident in each
    shared_kib: int  # in each
    block_shared_kib: int  # the most that one block can ask for
    clock_ghz: float
    memory_gib: int
    bandwidth: float  # bytes a second
    cache_mib: int


CARDS = {
    "H100": Card((9, 0), 132, 128, 2048, 228, 227, 1.98, 80, 3.35e12, 50),
    "T4": Card((7, 5), 40, 64, 1024, 64, 64, 1.59, 15, 3.2e11, 4),
}
# Autotuning needs a device, and Triton's products have no good tile size without it.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_NOT_KERNELS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?[\w.-]+ = (.*?) ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


class Kernel(NamedTuple):
    launches: int
    written: int  # bytes, by each launch
    is_cublas: bool
    workspace: int  # bytes that cuBLAS is lent, and need not write


def target_config(card: Card) -> str:
    """A GpuTargetConfigProto as text."""
    major, minor = card.capability
    return f"""
    platform_name: "CUDA"
    dnn_version_info {{ major: 9 minor: 10 }}
    gpu_device_info {{
      cuda_compute_capability {{ major: {major} minor: {minor} }}
      core_count: {card.cores}
      fpus_per_core: {card.lanes}
      clock_rate_ghz: {card.clock_ghz}
      device_memory_size: {card.memory_gib << 30}
      memory_bandwidth: {int(card.bandwidth)}
      l2_cache_size: {card.cache_mib << 20}
      threads_per_warp: 32
      threads_per_block_limit: 1024
      threads_per_core_limit: {card.threads}
      shared_memory_per_block: {48 << 10}
      shared_memory_per_block_optin: {card.block_shared_kib << 10}
      shared_memory_per_core: {card.shared_kib << 10}
      registers_per_block_limit: 65536
      registers_per_core_limit: 65536
      block_dim_limit_x: {2**31 - 1}
      block_dim_limit_y: 65535
      block_dim_limit_z: 65535
    }}"""


def compile_for(card: Card, stablehlo: str) -> Any:
    os.environ["JAX_PLATFORMS"] = "cpu"
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax.experimental import topologies
    from jaxlib.mlir import ir

    (device,) = topologies.get_topology_desc(
        "card", "cuda", target_config=target_config(card), topology="1x1x1"
    ).devices
    options = compiler.get_compile_options(1, 1, env_options_overrides=_OPTIONS)
    # TensorFlow leaves copies that StableHLO lacks. A conversion to the same type does as well.
    stablehlo = re.sub(r"(?<![\w.])mhlo\.copy\b", "stablehlo.convert", stablehlo)
    with mlir.make_ir_context():
        module = ir.Module.parse(stablehlo)
        return device.client.compile(module, xla_client.DeviceList((device,)), options)


def kernels(hlo: str) -> list[Kernel]:
    """Of a compiled module: each instruction that computes, once for each trip of its loops."""
    found = _COMPUTATION.findall(hlo)
    bodies = {"ENTRY" if is_entry else name: body for is_entry, name, body in found}

    def walk(name: str, trips: int) -> Iterator[Kernel]:
        for result, opcode, rest in _INSTRUCTION.findall(bodies[name]):
            if opcode == "while":
                count = int(_field(r'"known_trip_count":\{"n":"(\d+)"', rest))
                yield from walk(_field(r"body=%?([\w.-]+)", rest), trips * count)
            elif opcode == "call":
                yield from walk(_field(r"to_apply=%?([\w.-]+)", rest), trips)
            elif opcode == "conditional":
                raise ValueError("The kernels of a branch cannot be counted.")
            elif opcode not in _NOT_KERNELS:
                sizes = [_bytes(*array) for array in _ARRAY.findall(result)]
                is_cublas = 'custom_call_target="__cublas' in rest
                workspace = sizes.pop() if is_cublas and len(sizes) > 1 else 0
                yield Kernel(trips, sum(sizes), is_cublas, workspace)

    return list(walk("ENTRY", 1))


def _field(pattern: str, instruction: str) -> str:
    if not (found := re.search(pattern, instruction)):
        raise ValueError(f"No {pattern} in {instruction[:200]}")
    return found[1]


def _bytes(bits: str, dimensions: str) -> int:
    return int(bits or 8) * math.prod(map(int, re.findall(r"\d+", dimensions))) // 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("--save_hlo", type=Path, help="a file for the compiled module")
    options = parser.parse_args()
    executable = compile_for(CARDS[options.card], sys.stdin.read())
    hlo = executable.hlo_modules()[0].to_string()
    if options.save_hlo:
        options.save_hlo.write_text(hlo)
    found, memory = kernels(hlo), executable.get_compiled_memory_stats()
    costs = {
        "kernels": sum(kernel.launches for kernel in found),
        "cublas_kernels": sum(kernel.launches for kernel in found if kernel.is_cublas),
        "written": sum(kernel.launches * kernel.written for kernel in found),
        "arguments": memory.argument_size_in_bytes,
        "workspace": max(kernel.workspace for kernel in found),
        "temporary": memory.temp_size_in_bytes,
    }
    print(json.dumps(costs))


if __name__ == "__main__":
    main()
