"""Keras's own layers, whose code mostly calls the back end and so cannot be followed."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from onnx import TensorProto

from . import draws
from .keras_graph import Graph, Unsupported, Value, stored_order
from .keras_ops import OPERATIONS, channel_axis, convolve, pad, resize, slice_axes, window


def _bias(to: Graph, layer: Any) -> list[Value]:
    return [to.value(layer.bias)] if layer.use_bias else []


def _convolution(to: Graph, layer: Any, x: Value) -> Value:
    return convolve(to, layer, x, layer.kernel, _bias(to, layer), groups=layer.groups)


def _pointwise(to: Graph, x: Value, axis: int, kernel: Value, bias: list[Value]) -> Value:
    return to.on_channels("Conv", x, axis, [to.transpose(kernel, stored_order(kernel.rank)), *bias])


def _depthwise(to: Graph, layer: Any, x: Value) -> Value:
    separable = hasattr(layer, "pointwise_kernel")
    weight = layer.depthwise_kernel if separable else layer.kernel
    kernel = to.value(weight, (*layer.kernel_size, 1, -1))
    x = convolve(to, layer, x, kernel, [] if separable else _bias(to, layer), groups=weight.shape[-2])
    return (
        _pointwise(to, x, channel_axis(layer), to.value(layer.pointwise_kernel), _bias(to, layer)) if separable else x
    )


def _margins(span: int, stride: int, padding: str, extra: int | None) -> tuple[int, int]:
    """What a transposed convolution cuts off each end. An impulse shows it, since versions and back ends differ."""
    impulse, ramp = np.eye(2 * span + 1, dtype=np.float32)[span], np.arange(1, span + 1, dtype=np.float32)
    response = ops.conv_transpose(impulse[None, :, None], ramp[:, None, None], stride, padding, extra, "channels_last")
    before = span * stride - int(np.flatnonzero(ops.convert_to_numpy(response) > 0.5)[0])
    return before, 2 * span * stride + span - before - response.shape[1]


def _transposed(to: Graph, layer: Any, x: Value) -> Value:
    extras = layer.output_padding or [None] * (x.rank - 2)
    axes = zip(layer.kernel_size, layer.dilation_rate, layer.strides, extras, strict=True)
    margins = [_margins((size - 1) * step + 1, stride, layer.padding, extra) for size, step, stride, extra in axes]
    return to.on_channels(
        "ConvTranspose",
        x,
        channel_axis(layer),
        [to.transpose(to.value(layer.kernel), stored_order(x.rank)), *_bias(to, layer)],
        strides=layer.strides,
        dilations=layer.dilation_rate,
        pads=[before for before, _ in margins] + [max(after, 0) for _, after in margins],
        output_padding=[max(-after, 0) for _, after in margins],
    )


def _dense(to: Graph, layer: Any, x: Value) -> Value:
    if x.rank == 2:
        return to.node("Gemm", [x, to.value(layer.kernel), *_bias(to, layer)])
    return _pointwise(
        to, x, -1, to.value(layer.kernel, (1,) * (x.rank - 2) + tuple(layer.kernel.shape)), _bias(to, layer)
    )


def _along(to: Graph, weight: Any, axis: int, rank: int) -> Value:
    return to.reshape(to.value(weight), [-1] + [1] * (rank - 1 - axis % rank))


def _scaled(to: Graph, layer: Any, x: Value) -> Value:
    x = to.pointwise("Mul", x, _along(to, layer.gamma, layer.axis, x.rank)) if layer.scale else x
    return to.pointwise("Add", x, _along(to, layer.beta, layer.axis, x.rank)) if layer.center else x


def _scale_and_offset(to: Graph, layer: Any, shape: Any) -> list[Value]:
    return [
        to.value(layer.gamma if layer.scale else np.ones(shape)),
        to.value(layer.beta if layer.center else np.zeros(shape)),
    ]


def _batch_norm(to: Graph, layer: Any, x: Value) -> Value:
    moments = layer.moving_mean, layer.moving_variance
    if not (layer.trainable and to.training):  # Keras then uses the stored statistics in training too.
        mean, variance = (_along(to, each, layer.axis, x.rank) for each in moments)
        deviation = to.pointwise("Sqrt", to.pointwise("Add", variance, layer.epsilon))
        return _scaled(to, layer, to.pointwise("Div", to.pointwise("Sub", x, mean), deviation))
    others = [*_scale_and_offset(to, layer, layer.moving_mean.shape), *map(to.value, moments)]
    return to.on_channels("BatchNormalization", x, layer.axis, others, epsilon=layer.epsilon, momentum=layer.momentum)


def _group_norm(to: Graph, layer: Any, x: Value) -> Value:
    """As PyTorch exports it, which every runtime takes."""
    axis = layer.axis % x.rank
    order = [0, axis, *(other for other in range(1, x.rank) if other != axis)]
    planes = to.transpose(x, order)
    plain = [to.constant(np.full(layer.groups, value)) for value in (1, 0)]
    normal = to.node(
        "InstanceNormalization", [to.reshape(planes, [0, layer.groups, -1]), *plain], epsilon=layer.epsilon
    )
    normal = to.node("Reshape", [normal, to.node("Shape", [planes], 1)], x.rank)
    return _scaled(to, layer, to.transpose(normal, np.argsort(order).tolist()))


def _layer_norm(to: Graph, layer: Any, x: Value) -> Value:
    if getattr(layer, "rms_scaling", False):
        raise Unsupported("rms_scaling")
    axes = [int(axis) % x.rank for axis in np.ravel(layer.axis)]
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    inputs = [to.transpose(x, order), *_scale_and_offset(to, layer, [x.shape[axis] for axis in axes])]
    normal = to.node("LayerNormalization", inputs, axis=-len(axes), epsilon=layer.epsilon)
    return to.transpose(normal, np.argsort(order).tolist())


def _normalization(to: Graph, layer: Any, x: Value) -> Value:
    deviation = np.maximum(np.sqrt(keras.ops.convert_to_numpy(layer.variance)), keras.config.epsilon())
    if layer.invert:
        return to.pointwise("Add", to.pointwise("Mul", x, deviation), layer.mean)
    return to.pointwise("Div", to.pointwise("Sub", x, layer.mean), deviation)


def _rescaling(to: Graph, layer: Any, x: Value) -> Value:
    scale = np.asarray(layer.scale)
    if scale.ndim and keras.config.image_data_format() == "channels_first":
        scale = scale.reshape(scale.shape + (1,) * (3 - scale.ndim))
    return to.pointwise("Add", to.pointwise("Mul", x, scale), layer.offset)


def _spatial_axes(layer: Any, x: Value) -> range:
    return range(2, x.rank) if hasattr(layer, "data_format") and channel_axis(layer) == 1 else range(1, x.rank - 1)


def _padding(to: Graph, layer: Any, x: Value) -> Value:
    amounts = np.zeros((x.rank, 2), int)
    amounts[_spatial_axes(layer, x)] = np.reshape(layer.padding, (-1, 2))
    return pad(to, x, amounts)


def _cropping(to: Graph, layer: Any, x: Value) -> Value:
    cuts = zip(_spatial_axes(layer, x), np.reshape(layer.cropping, (-1, 2)).tolist(), strict=True)
    return slice_axes(to, x, {axis: slice(before, -after or None) for axis, (before, after) in cuts})


def _upsampling(to: Graph, layer: Any, x: Value) -> Value:
    if x.rank == 3:  # It has no data format.
        return to.node("Resize", [x, None, to.constant([1, layer.size, 1])], mode="nearest")
    return resize(to, layer, x, factors=layer.size)


def _pooling(kind: str) -> Callable[[Graph, Any, Value], Value]:
    return lambda to, layer, x: to.on_channels(kind, x, channel_axis(layer), [], **window(layer, layer.pool_size))


def _global_pooling(kind: str) -> Callable[[Graph, Any, Value], Value]:
    def pool(to: Graph, layer: Any, x: Value) -> Value:
        x = to.on_channels(kind, x, channel_axis(layer), [])
        return x if layer.keepdims else to.node("Flatten", [x], 2)

    return pool


def _flatten(to: Graph, layer: Any, x: Value) -> Value:
    if channel_axis(layer) == 1 and x.rank > 2:
        x = to.transpose(x, [0, *range(2, x.rank), 1])
    return to.reshape(x, [0, -1])


def _embedding(to: Graph, layer: Any, x: Value) -> Value:
    return to.node("Gather", [to.value(layer.embeddings), to.node("Cast", [x], to=TensorProto.INT64)], x.rank + 1)


def drop(to: Graph, x: Value, rate: float, noise: Any = None) -> Value:
    """Along an axis where `noise` is 1, one draw serves all elements."""
    if not (rate and to.training):
        return x
    if noise is None:
        return to.pointwise("Dropout", x, rate)
    # Other runtimes pass a Dropout by, and so multiply by ones.
    shared = to.constant([True] * (x.rank - len(noise)) + [size == 1 for size in noise], bool)
    sizes = to.node("Where", [shared, to.integers(1), to.node("Shape", [x], 1)])
    return to.pointwise("Mul", x, to.pointwise("Dropout", to.node("Expand", [to.constant(1), sizes], x.rank), rate))


def _dropout(to: Graph, layer: Any, x: Value) -> Value:
    return drop(to, x, layer.rate, layer.noise_shape)


def _spatial_dropout(to: Graph, layer: Any, x: Value) -> Value:
    return drop(to, x, layer.rate, [1 if axis in _spatial_axes(layer, x) else None for axis in range(x.rank)])


# By the name of the class, without 1D, 2D or 3D. The caller applies the layer's activation.
LAYERS: dict[str, Callable[[Graph, Any, Value], Any]] = {
    "Conv": _convolution,
    "DepthwiseConv": _depthwise,
    "SeparableConv": _depthwise,
    "ConvTranspose": _transposed,
    "Dense": _dense,
    "Embedding": _embedding,
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "Normalization": _normalization,
    "Rescaling": _rescaling,
    "PReLU": lambda to, layer, x: to.pointwise("PRelu", x, layer.alpha),
    "Resizing": lambda to, layer, x: resize(to, layer, x, sizes=[layer.height, layer.width]),
    "UpSampling": _upsampling,
    "MaxPooling": _pooling("MaxPool"),
    "AveragePooling": _pooling("AveragePool"),
    "GlobalMaxPooling": _global_pooling("GlobalMaxPool"),
    "GlobalAveragePooling": _global_pooling("GlobalAveragePool"),
    "ZeroPadding": _padding,
    "Cropping": _cropping,
    "Flatten": _flatten,
    "Reshape": lambda to, layer, x: to.reshape(x, [0, *layer.target_shape]),
    "Activation": lambda to, layer, x: x,
    "Permute": lambda to, layer, x: to.transpose(x, [0, *layer.dims]),
    "Softmax": OPERATIONS["Softmax"],
    "Dropout": _dropout,
    "SpatialDropout": _spatial_dropout,
}


def _merged(function: Callable[[Any, Any], Any], layer: Any, inputs: list[Any]) -> Any:
    rank = max(len(x.shape) for x in inputs)
    aligned = [x if len(x.shape) == rank else x[(slice(None), *[None] * (rank - len(x.shape)))] for x in inputs]
    return functools.reduce(function, aligned)


def _attention(layer: Any, query: Any, value: Any, key: Any = None, **options: Any) -> Any:
    if used := [name for name, option in options.items() if option is not None and option is not False]:
        raise ValueError(f"{used[0]} is not supported")
    keys = layer._key_dense(value if key is None else key)
    scores = ops.einsum(layer._dot_product_equation, keys, layer._query_dense(query) * layer._key_dim**-0.5)
    weights = layer._dropout_layer(layer._softmax(scores))
    return layer._output_dense(ops.einsum(layer._combine_equation, weights, layer._value_dense(value)))


def _dropping_ones(layer: Any, x: Any) -> draws.Drop:
    ones = ops.cast(ops.equal(x, x), "float32")  # Not a constant, which would be as large as the image.
    names = (f"{layer.name}_draw_{number}" for number in itertools.count())
    return lambda rate: keras.layers.Dropout(rate, getattr(layer, "noise_shape", None), 0, name=next(names))(ones)


def _gaussian_noise(layer: Any, inputs: Any) -> Any:
    return inputs + draws.normal(_dropping_ones(layer, inputs), layer.stddev) if layer.stddev else inputs


def _gaussian_dropout(layer: Any, inputs: Any) -> Any:
    deviation = math.sqrt(layer.rate / (1 - layer.rate))
    return inputs * (draws.normal(_dropping_ones(layer, inputs), deviation) + 1.0) if deviation else inputs


def _alpha_dropout(layer: Any, inputs: Any) -> Any:
    return draws.alpha_dropout(_dropping_ones(layer, inputs), inputs, layer.rate) if layer.rate else inputs


# Likewise, but restated in keras.ops. Each takes the layer and the arguments of its call.
RESTATED: dict[str, Callable[..., Any]] = {
    "Add": functools.partial(_merged, ops.add),
    "Subtract": functools.partial(_merged, ops.subtract),
    "Multiply": functools.partial(_merged, ops.multiply),
    "Maximum": functools.partial(_merged, ops.maximum),
    "Minimum": functools.partial(_merged, ops.minimum),
    "Average": lambda layer, inputs: _merged(ops.add, layer, inputs) / len(inputs),
    "Concatenate": lambda layer, inputs: ops.concatenate(inputs, layer.axis),
    "MultiHeadAttention": _attention,
    "GaussianNoise": _gaussian_noise,
    "GaussianDropout": _gaussian_dropout,
    "AlphaDropout": _alpha_dropout,
}
