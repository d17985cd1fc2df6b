import gc
import os
import shutil

import pytest
from hypothesis import settings

from bertpre.cli.process import fast_compile_flag, load_tensorflow
from bertpre.report.charts import Drawn
from tests.helpers import SAMPLE, SMALL, bertpre

os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
# The tests' models are so small that compiling them is most of the time.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {fast_compile_flag()}"
os.environ["TF_XLA_FLAGS"] = ""  # no compiled step is kept
load_tensorflow(verbose=False)

import tensorflow as tf  # noqa: E402
from tensorflow.python.util import tf_stack  # noqa: E402

# Two logical CPUs stand in for two GPUs.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})  # slow, as XLA is
# A tiny run ends before XLA would have compiled it, so only the modules that are marked compile.
COMPILING = tf.function
tf.function = lambda *args, **options: COMPILING(*args, **options | {"jit_compile": False})
# Noting where each operation was made takes a tenth of the time to trace a step.
STACK = tf_stack.extract_stack()
tf_stack.extract_stack = lambda stacklevel=1: STACK
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest modules go first, so that no worker is left with one while the other waits."""
    gc.freeze()  # what the modules have imported stays, and need not be searched again and again
    items.sort(
        key=lambda item: not (item.get_closest_marker("compiled") or "processes" in item.nodeid)
    )


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run of 40 steps. Tests that change it take `run` instead."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    done = bertpre("pretrain", *SMALL, input_file=SAMPLE, output_dir=folder)
    assert done.code == 0, done.err
    folder.with_name("stdout").write_text(done.out, encoding="utf-8")
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture(scope="session")
def tokenizer(trained):
    from bertpre.vocab.files import read_tokenizer

    return read_tokenizer(trained / "vocab")


@pytest.fixture(scope="session")
def bert_tiny():
    from huggingface_hub import hf_hub_download

    name = "google/bert_uncased_L-2_H-128_A-2"
    try:
        hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"The Hugging Face Hub cannot be reached: {error}")
    return name


@pytest.fixture
def compiled(monkeypatch):
    """For one test of a module that is not marked."""
    monkeypatch.setattr(tf, "function", COMPILING)


@pytest.fixture(scope="module", autouse=True)
def compiled_if_marked_and_without_pictures(request):
    """Drawing the charts takes a fifth of a tiny run. The report keeps their titles."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "report":
            patch.setattr("bertpre.report.draw", lambda chart: Drawn(chart, ""))
        if request.node.get_closest_marker("compiled"):
            patch.setattr(tf, "function", COMPILING)
        yield
