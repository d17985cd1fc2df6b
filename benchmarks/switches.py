"""Switches off techniques that have no flag, for `step_ablations`. Each patches this process."""

from typing import Any

from bertpre.cli import process


def default_allocator() -> None:
    process.keep_freed_memory = lambda: None


def no_xla() -> None:
    process.load_tensorflow(verbose=False)
    import tensorflow as tf

    from bertpre.models import kernels

    function = tf.function
    tf.function = lambda *args, **options: function(*args, **options | {"jit_compile": False})
    kernels.transposed_product = lambda a, b: tf.matmul(a, b, transpose_a=True)


def whole_last_layer() -> None:
    process.load_tensorflow(verbose=False)
    import tensorflow as tf

    from bertpre.models.bert import Bert

    encode = Bert.encode

    def then_gather(
        self: Bert, ops: Any, tokens: Any, positions: Any = None, depth: int | None = None
    ) -> Any:
        states = encode(self, ops, tokens, None, depth)
        return states if positions is None else tf.gather(states, positions, batch_dims=1)

    Bert.encode = then_gather


def plain_vocabulary_loss() -> None:
    process.load_tensorflow(verbose=False)
    import tensorflow as tf

    from bertpre.models import tensorflow_ops

    def plain(states: Any, table: Any, bias: Any, targets: Any) -> Any:
        logits = tf.matmul(states, table, transpose_b=True) + bias
        is_best = tf.gather(logits, targets, batch_dims=1) >= tf.reduce_max(logits, axis=1)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)
        return losses, tf.cast(is_best, tf.float32)

    tensorflow_ops.vocabulary_loss = plain
