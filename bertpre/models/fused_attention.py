"""cuDNN's fused attention, which TensorFlow's XLA reaches by a custom call.

cuDNN's own window is one-sided, and its packing needs Hopper, so both go in as a bias.
"""

import json
from typing import Any

import tensorflow as tf

from bertpre.models.architecture import Architecture
from bertpre.models.tensorflow_private import xla

_TARGET = "__cudnn$fmhaScaleBiasSoftmax"
_HIDDEN = -3e4  # the bias of a key that a query does not see; float16 ends at 65,504
_ALIGNMENT = 8  # of lengths and head sizes
_LARGEST_HEAD, _OLDEST_CARD = 128, (8, 0)
# The axes that each product sums over, of its two operands [batch, heads, length, ...].
_FORWARD = {"bmm1": (3, 3), "bmm2": (3, 2)}
_BACKWARD = {
    "bmm1_grad_gemm1": (2, 2),
    "bmm1_grad_gemm2": (3, 2),
    "bmm2_grad_gemm1": (2, 2),
    "bmm2_grad_gemm2": (3, 3),
}


def why_not(model: Architecture, precision: str, capability: tuple[int, int]) -> str | None:
    """None where fused attention applies, on a GPU of this compute capability."""
    if precision == "float32":
        return "it needs 16 bits, and --precision is float32"
    if tuple(capability) < _OLDEST_CARD:
        return "it needs an Ampere card or a newer one"
    if model.head_size % _ALIGNMENT or model.head_size > _LARGEST_HEAD:
        return (
            f"it needs a head size that is a multiple of {_ALIGNMENT}, up to {_LARGEST_HEAD}, and "
            f"this one is {model.head_size}"
        )
    if model.attention_probs_dropout_prob:  # cuDNN's would be the same in every step
        return "it needs --attention_probs_dropout_prob=0"
    return None


def fused_attention(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, sees: tf.Tensor
) -> tf.Tensor:
    """Of [batch * heads, length, head_size], under the mask [batch, 1, queries, keys]."""
    batch, _, count, length = sees.shape

    def aligned(x: tf.Tensor) -> tf.Tensor:  # [batch, heads, length, head_size]
        x = tf.pad(x, [[0, 0], [0, -x.shape[1] % _ALIGNMENT], [0, 0]])
        return tf.reshape(x, [batch, -1, *x.shape[1:]])

    sees = tf.pad(sees, [[0, 0], [0, 0], [0, -count % _ALIGNMENT], [0, -length % _ALIGNMENT]])
    bias = tf.cast(tf.where(sees, 0.0, _HIDDEN), queries.dtype)

    @tf.custom_gradient
    def attend(*projections: tf.Tensor) -> Any:
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in projections]
        of_totals = tf.TensorSpec(specs[0].shape[:3])  # the log of each softmax's sum
        context, totals = _call(_TARGET, _FORWARD, [*projections, bias], [specs[0], of_totals])

        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            operands = [*projections, totals, upstream, bias, context]
            return _call(f"{_TARGET}Backward", _BACKWARD, operands, specs)

        return context, gradient

    context = attend(aligned(queries), aligned(keys), aligned(values))
    return tf.reshape(context[:, :, :count], queries.shape)


def _call(
    target: str, products: dict[str, tuple[int, int]], operands: list[tf.Tensor], results: list[Any]
) -> list[tf.Tensor]:
    queries, keys = operands[:2]
    config: dict[str, Any] = {
        "fmha_scale": queries.shape[3] ** -0.5,
        "is_flash_attention": True,
        "mask_type": "NO_MASK",
        "dropout_rate": 0.0,
        "max_seg_per_batch": 1,
        "intermediate_tensor_shape": {
            "element_type": "BF16" if queries.dtype == tf.bfloat16 else "F16",
            "dimensions": [*queries.shape[:3], keys.shape[2]],
            "is_dynamic_dimension": [False] * 4,
            "layout": {"minor_to_major": [3, 2, 1, 0]},
        },
    }
    for name, (left, right) in products.items():
        config[f"{name}_dot_dimension_numbers"] = {
            "lhs_contracting_dimensions": [left],
            "rhs_contracting_dimensions": [right],
            "lhs_batch_dimensions": [0, 1],
            "rhs_batch_dimensions": [0, 1],
        }
    workspace = tf.TensorSpec([0], tf.uint8)  # XLA gives it the size that cuDNN asks for
    backend_config = json.dumps({"cudnn_fmha_backend_config": config})
    return list(xla.custom_call_v2(target, operands, [*results, workspace], backend_config)[:-1])
