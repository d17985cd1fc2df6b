"""Switches off techniques that have no flag, for `step_ablations`. Each patches this process."""

from typing import Any

from bertpre.cli import process


def default_allocator() -> None:
    process.keep_freed_memory = lambda: None


def no_xla() -> None:
    process.load_tensorflow(verbose=False)
    import tensorflow as tf
    from bertpre.model import vocabulary_loss

    function = tf.function
    tf.function = lambda *args, **options: function(*args, **options | {"jit_compile": False})
    vocabulary_loss.transposed_product = lambda a, b: tf.matmul(a, b, transpose_a=True)


def whole_last_layer() -> None:
    process.load_tensorflow(verbose=False)
    import tensorflow as tf
    from bertpre.model.encoder import Encoder

    call = Encoder.call

    def then_gather(
        self: Encoder, tokens: Any, output_positions: Any = None, key: Any = None
    ) -> Any:
        encoded = call(self, tokens, None, key)
        encoded.hidden_states[-1] = tf.gather(
            encoded.hidden_states[-1], output_positions, batch_dims=1
        )
        return encoded

    Encoder.call = then_gather


def plain_vocabulary_loss() -> None:
    process.load_tensorflow(verbose=False)
    import tensorflow as tf
    from bertpre.model import pretraining

    def plain(states: Any, table: Any, bias: Any, targets: Any) -> Any:
        logits = tf.matmul(states, table, transpose_b=True) + bias
        is_best = tf.gather(logits, targets, batch_dims=1) >= tf.reduce_max(logits, axis=1)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)
        return losses, tf.cast(is_best, tf.float32)

    pretraining.vocabulary_loss = plain
