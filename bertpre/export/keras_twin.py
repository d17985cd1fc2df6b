"""The same model made of Keras's own layers, so that it loads and trains without bertpre."""

from typing import Any

import keras
from keras import layers, ops

from bertpre.model.heads import Features
from bertpre.model.loading import for_fine_tuning, loaded
from bertpre.pretrained.bert import huggingface_name
from bertpre.pretrained.handle import PretrainedModel
from bertpre.tasks import task_of


def _layer_name(name: str) -> str:
    return huggingface_name(name).removesuffix(".weight").replace(".", "_")


class _Builder:
    """Applies layers, and gives each the pretrained weights of its name."""

    def __init__(self, pretrained: PretrainedModel) -> None:
        self.weights, self.config = pretrained.weights, for_fine_tuning(pretrained.config)

    def apply(self, layer: Any, names: list[str], *inputs: Any, **options: Any) -> Any:
        output = layer(*inputs, **options)
        arrays = [self.weights[f"{name}.{kind}"].T for name in names for kind in ("weight", "bias")]
        layer.set_weights([x.reshape(v.shape) for x, v in zip(arrays, layer.weights, strict=True)])
        return output

    def dense(self, name: str, x: Any, activation: str | None = None) -> Any:
        size = len(self.weights[f"{name}.bias"])
        return self.apply(layers.Dense(size, activation, name=_layer_name(name)), [name], x)

    def dropout(self, x: Any) -> Any:
        return layers.Dropout(self.config.hidden_dropout_prob)(x)

    def norm(self, name: str, x: Any) -> Any:
        norm = layers.LayerNormalization(epsilon=self.config.layer_norm_eps, name=_layer_name(name))
        return self.apply(norm, [name], x)

    def embed(self, kind: str, ids: Any) -> Any:
        name = f"encoder.embeddings.{kind}"
        table = self.weights[name]
        return layers.Embedding(*table.shape, weights=table, name=_layer_name(name))(ids)

    def attend(self, layer: str, x: Any, mask: Any) -> Any:
        config = self.config
        names = [f"{layer}.attention{end}" for end in (".query", ".key", ".value", "_output")]
        attention = layers.MultiHeadAttention(
            config.num_attention_heads,
            config.head_size,
            dropout=config.attention_probs_dropout_prob,
            name=_layer_name(names[0]).rsplit("_", 2)[0],
        )
        return self.apply(attention, names, x, x, attention_mask=mask)

    def encode(self, inputs: dict[str, Any]) -> Any:
        """[batch, length, hidden]"""
        positions = ops.cumsum(ops.ones_like(inputs["input_ids"]), axis=1) - 1
        x = self.embed("tokens", inputs["input_ids"]) + self.embed("positions", positions)
        if self.config.type_vocab_size:
            x = x + self.embed("types", inputs.get("token_type_ids", ops.zeros_like(positions)))
        x = self.dropout(self.norm("encoder.embeddings.output_norm", x))
        if self.config.embedding_width != self.config.hidden_size:
            x = self.dense("encoder.embeddings.projection", x)
        mask = ops.expand_dims(ops.cast(inputs["attention_mask"], "bool"), 1)  # [batch, 1, length]
        for index in range(self.config.num_hidden_layers):
            layer = f"encoder.layers.{index}"
            x = self.norm(f"{layer}.attention_norm", x + self.dropout(self.attend(layer, x, mask)))
            inner = self.dense(f"{layer}.intermediate", x)
            if self.config.hidden_act == "relu":
                inner = ops.relu(inner)
            else:
                inner = ops.gelu(inner, approximate=self.config.hidden_act == "gelu_new")
            output = self.dropout(self.dense(f"{layer}.feed_forward_output", inner))
            x = self.norm(f"{layer}.output_norm", x + output)
        return x


def keras_twin(pretrained: PretrainedModel, with_head: bool) -> keras.Model:
    """Outputs `logits` with a task's head; otherwise `last_hidden_state` and `pooler_output`."""
    build = _Builder(pretrained)
    names = pretrained.config.input_names
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in names}
    states = build.encode(inputs)
    outputs = {"last_hidden_state": states}
    if "encoder.pooler.weight" in pretrained.weights:
        activation = pretrained.family.pooler_activation
        outputs["pooler_output"] = build.dense("encoder.pooler", states[:, 0], activation)
    if with_head and (task := task_of(pretrained)):
        head = loaded(task.make_head(build.config), pretrained, "head")
        features = Features(states, outputs.get("pooler_output"), inputs["attention_mask"])
        outputs = {task.output_name: head.logits(features, build.dropout)}
    return keras.Model(inputs, outputs, name=pretrained.config.family)
