"""Frees the graphs that a job traced, in a process that goes on to other jobs."""

import contextlib
import gc
from collections.abc import Iterator

from tensorflow.python.eager import context
from tensorflow.python.framework import ops


@contextlib.contextmanager
def graphs_freed() -> Iterator[None]:
    """A graph holds the weights that it reads, and TensorFlow has no public way to drop one.

    It registers each `tf.custom_gradient` for good, though only tracing needs that. What XLA
    compiled stays even so, since its cache has no eviction.
    """
    gradients = ops._gradient_registry._registry
    before = set(gradients)
    try:
        yield
    finally:
        for name in set(gradients) - before:
            if name.startswith("CustomGradient-"):
                del gradients[name]
        gc.collect()  # graphs are cycles
        context.context().clear_kernel_cache()
