"""All that bertpre takes from TensorFlow's private API. A new release may move any of it."""

from collections.abc import MutableMapping
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla.xla_data_pb2 import DotDimensionNumbers
from tensorflow.python.client import device_lib
from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

__all__ = ["DotDimensionNumbers", "xla"]

expand_tasks_per_node = slurm_cluster_resolver.expand_tasks_per_node


def is_compiled() -> bool:
    """XLA's own operations run nowhere else, and an export must not hold them."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def gpu_bytes() -> int:
    """What TensorFlow may allocate on the smallest GPU."""
    found = device_lib.list_local_devices(context.context().config)
    return int(min(device.memory_limit for device in found if device.device_type == "GPU"))


def renumber_all_reduces() -> None:
    """Each strategy would number its all-reduces from the same start.

    TensorFlow refuses a number whose shape or devices have changed, as from pretraining to
    fine-tuning.
    """
    tf.distribute.MirroredStrategy._collective_key_base += 1000


def registered_gradients() -> MutableMapping[str, Any]:
    return ops._gradient_registry._registry


def clear_kernel_cache() -> None:
    context.context().clear_kernel_cache()
