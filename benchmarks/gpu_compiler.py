"""Compiles what `gpu_export` wrote for a GPU that is not there, and prints its costs.

It needs JAX's CUDA build. Nothing is run, so the figures show no speed.
"""

import argparse
import gzip
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_kernels import kernels

# Both autotuning and cuDNN need a device. All other settings are the compiler's defaults.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_mock_custom_calls": True}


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


def compile_for(card: Card, program: Path) -> Any:
    """cuDNN's attention becomes a call that XLA does not know, with the same arrays."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    from jax._src import compiler
    from jax._src.lib import xla_client
    from jax.experimental import topologies

    from benchmarks.stablehlo import module_of

    (device,) = topologies.get_topology_desc(
        "card", "cuda", target_config=target_config(card), topology="1x1x1"
    ).devices
    stored = json.loads(gzip.decompress(program.read_bytes()))
    stored["stablehlo"] = stored["stablehlo"].replace("__cudnn$", "__cudnn_stand_in_")
    options = compiler.get_compile_options(1, 1, env_options_overrides=_OPTIONS)
    with (module := module_of(stored)).context:
        return device.client.compile(module, xla_client.DeviceList((device,)), options)


def costs(card: Card, program: Path) -> tuple[int, int, Any]:
    """Its kernels, the bytes that they write, and its memory."""
    executable = compile_for(card, program)
    found = kernels(executable.hlo_modules()[0].to_string())
    launches, written = sum(x.launches for x in found), sum(x.launches * x.written for x in found)
    return launches, written, executable.get_compiled_memory_stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path, help="folders such as STEPS/base-512")
    parser.add_argument("--card", choices=CARDS, default="H100")
    parser.add_argument("--attention", nargs="+", default=["plain", "fused"])
    options = parser.parse_args()
    print("| case | attention | kernels | GB written | GB at the peak |")
    for case in options.cases:
        *of_update, update = costs(CARDS[options.card], case / "update.gz")
        for attention in options.attention:
            launches, written, gradient = costs(CARDS[options.card], case / f"{attention}.gz")
            # The update's arguments are the weights, the gradients and the optimizer's state. All
            # three stay on the device beside the temporary memory of either function.
            temporary = max(gradient.temp_size_in_bytes, update.temp_size_in_bytes)
            print(
                f"| {case.name} | {attention} | {launches + of_update[0]:,} | "
                f"{(written + of_update[1]) / 1e9:.1f} | "
                f"{(update.argument_size_in_bytes + temporary) / 1e9:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
