from types import SimpleNamespace

import numpy as np
import pytest

from bertpre.progress import collected_warnings
from bertpre.run.metrics import format_metrics
from bertpre.train import speed
from tests.helpers import resolved

STEP = resolved(preset="base", max_seq_length=128, masked_lm_prob=0.15, softmax_samples=0).step


def speedometer(names=(), precision="bfloat16", make=lambda _: [np.ones((2, 128))]):
    devices = SimpleNamespace(gpu_names=names, precision=precision, workers=2)
    return speed.Speedometer(STEP, devices, make)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("Tesla T4", 65),
        ("NVIDIA T400", 0),
        ("NVIDIA RTX A4000", 0),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 0),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 0),
    ],
)
def test_a_card_is_known_by_its_whole_name(name, teraflops):
    assert (speed.peak_flops(name) or 0) == teraflops * 1e12


@pytest.mark.parametrize(
    ("names", "precision", "share"),
    [
        # A token is about 6 x 85M parameters in the layers: 4e6 x 515e6 / (4 x 989e12).
        (["NVIDIA H100 80GB HBM3"] * 2, "bfloat16", " (52% of the peak)"),
        (["NVIDIA H100 80GB HBM3"] * 2, "float32", ""),
        (["NVIDIA H100 80GB HBM3", "Unknown"], "bfloat16", ""),
        ([], "bfloat16", ""),
    ],
)
def test_the_share_is_of_all_workers_cards_and_only_of_known_ones(names, precision, share):
    meter = speedometer(names, precision)
    meter.batch(0)
    assert format_metrics(meter.metrics(8_000_000, 2.0)) == f"| 4,000,000 tokens/s{share}"


@pytest.mark.parametrize(("seconds_to_make", "warnings"), [(0.6, 0), (0.98, 1)])
def test_batches_that_take_as_long_as_the_steps_are_warned_of_once(
    monkeypatch, seconds_to_make, warnings
):
    time = SimpleNamespace(now=0.0, perf_counter=lambda: time.now)
    monkeypatch.setattr(speed, "time", time)
    meter = speedometer(make=lambda _: setattr(time, "now", time.now + seconds_to_make))
    with collected_warnings() as found:
        for step in range(100):
            meter.batch(step)
            meter.metrics(1, 1.0)
    assert [x.partition(":")[0] for x in found] == ["Training waits for its batches"] * warnings
