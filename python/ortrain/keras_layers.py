"""Keras 3 models as ONNX, layer by layer and on any back end, so that every weight stays itself and can go back.

Inside the graph channels come first, as ONNX's operators want them.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ._core import Error
from ._data import Array

_OPSET = 20
_IR_VERSION = 10  # The first with tags on values.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "linear": ("Identity", {}),
    "relu": ("Relu", {}),
    "leaky_relu": ("LeakyRelu", {"alpha": 0.2}),
    "elu": ("Elu", {}),
    "selu": ("Selu", {}),
    "gelu": ("Gelu", {}),
    "mish": ("Mish", {}),
    "hard_silu": ("HardSwish", {}),
    "softplus": ("Softplus", {}),
    "sigmoid": ("Sigmoid", {}),
    "tanh": ("Tanh", {}),
    "softmax": ("Softmax", {"axis": 1}),
}
_RESIZE_MODES = {"nearest": "nearest", "bilinear": "linear"}
_MERGES = {
    "Add": "Add",
    "Subtract": "Sub",
    "Multiply": "Mul",
    "Divide": "Div",
    "TrueDivide": "Div",
    "Power": "Pow",
    "Maximum": "Max",
    "Minimum": "Min",
}


def _unsupported(layer: Any, what: str = "") -> Error:
    return Error(
        f"ortrain.export() cannot convert {what or type(layer).__name__} in the layer '{layer.name}'. "
        "The script models/export/from_keras.py takes any layer, but its weights cannot be loaded back."
    )


def _axis(axis: int, rank: int) -> int:
    """Where an axis of Keras's lies with channels first."""
    order: list[int] = [0, *range(2, rank), 1]
    return order[axis]


def _unwrapped(node: Any) -> Any:
    """A node's layer, or for a Lambda the model that its arithmetic makes."""
    layer = node.operation
    if not isinstance(layer, keras.layers.Lambda):
        return layer
    inputs = keras.tree.map_structure(lambda x: keras.Input(batch_shape=x.shape), node.arguments.args[0])
    try:
        return keras.Model(inputs, layer.function(inputs, **layer.arguments))
    except (AttributeError, TypeError, ValueError) as error:
        raise _unsupported(layer, "a Lambda that is not arithmetic") from error


def _require_plain_training(model: Any) -> None:
    parts = [(weight.path, weight) for weight in model.trainable_weights]
    parts += [(layer.name, layer) for layer in model._flatten_layers()]
    for name, part in parts:
        for rule in ("regularizer", "constraint", "activity_regularizer"):
            if getattr(part, rule, None) is not None:
                raise Error(
                    f"'{name}' has a {type(getattr(part, rule)).__name__} as its {rule}, which would not be applied. "
                    f"Set its .{rule} to None. For an L2 of x on all weights, give fit() a weight_decay of 2x."
                )


class _Converter:
    def __init__(self, model: Any) -> None:
        self.nodes: list[Any] = []
        self.tensors: dict[str, Any] = {}
        self.tags: dict[str, Any] = {}
        self._numbers = {id(weight): number for number, weight in enumerate(model.weights)}
        self._scope = ""

    def node(self, kind: str, inputs: list[str], **attributes: Any) -> str:
        name = f"{self._scope}/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, values: Any, dtype: Any = np.float32) -> str:
        return self.node("Constant", [], value=numpy_helper.from_array(np.asarray(values, dtype)))

    def by_channel(self, values: Any, rank: int) -> str:
        """A number, or one for each channel."""
        return self.constant(np.reshape(values, (-1,) + (1,) * (rank - 2)) if np.ndim(values) else values)

    def weight(self, variable: Any, shape: tuple[int, ...] | None = None) -> str:
        """Its name ends in its place among the model's weights, since Keras numbers layers anew in each build."""
        name = f"{variable.path}:{self._numbers[id(variable)]}"
        values = np.asarray(variable.numpy(), np.float32).reshape(shape or variable.shape)
        self.tensors[name] = numpy_helper.from_array(
            np.moveaxis(values, (-1, -2), (0, 1)) if values.ndim > 2 else values, name
        )
        # The tag of PyTorch's exporter, by which ortrain knows what trains.
        self.tags[name] = helper.make_tensor_value_info(name, TensorProto.FLOAT, list(self.tensors[name].dims))
        self.tags[name].metadata_props.add(
            key="pkg.torch.export.graph_signature.InputSpec.kind", value="PARAMETER" if variable.trainable else "BUFFER"
        )
        return name

    def channel_weight(self, variable: Any, rank: int) -> str:
        return self.node("Reshape", [self.weight(variable), self.constant((-1,) + (1,) * (rank - 2), np.int64)])

    def model(self, model: Any, inputs: list[str]) -> list[str]:
        graph = getattr(model, "_functional", model)
        if not hasattr(graph, "_nodes_by_depth"):
            raise _unsupported(model, "a model that is subclassed or not built")
        names = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for depth in sorted(graph._nodes_by_depth, reverse=True):
            for node in graph._nodes_by_depth[depth]:
                if node.is_input:
                    continue
                self._scope = node.operation.name
                shape = node.input_tensors[0].shape
                given = [
                    names[id(x)] if id(x) in names else self.by_channel(x, len(shape))
                    for x in keras.tree.flatten(node.arguments.args)
                ]
                results = self.layer(_unwrapped(node), given, shape)
                names.update(zip(map(id, node.outputs), results, strict=True))
        return [names[id(output)] for output in graph.outputs]

    def layer(self, layer: Any, inputs: list[str], shape: tuple[int, ...]) -> list[str]:
        if isinstance(layer, keras.Model):
            return self.model(layer, inputs)
        if getattr(layer, "data_format", "channels_last") != "channels_last":
            raise _unsupported(layer, "channels_first")
        kind = type(layer).__name__.replace("1D", "").replace("2D", "").replace("3D", "")
        if kind in _MERGES:
            result = inputs[0]
            for other in inputs[1:]:
                result = self.node(_MERGES[kind], [result, other])
            return [result]
        if kind == "Concatenate":
            return [self.node("Concat", inputs, axis=_axis(layer.axis, len(shape)))]
        if kind not in _LAYERS:
            raise _unsupported(layer)
        return [self.activate(layer, _LAYERS[kind](self, layer, inputs[0], shape))]

    def activate(self, layer: Any, x: str) -> str:
        name = getattr(getattr(layer, "activation", None), "__name__", "linear")
        if name == "silu":
            return self.node("Mul", [x, self.node("Sigmoid", [x])])
        if name not in _ACTIVATIONS:
            raise _unsupported(layer, f"the activation {name}")
        kind, attributes = _ACTIVATIONS[name]
        return x if name == "linear" else self.node(kind, [x], **attributes)

    def bias(self, layer: Any) -> list[str]:
        return [self.weight(layer.bias)] if layer.use_bias else []


def _window(layer: Any, sizes: tuple[int, ...]) -> dict[str, Any]:
    attributes = {"kernel_shape": sizes, "strides": layer.strides}
    dilations = getattr(layer, "dilation_rate", (1,))
    if layer.padding not in ("valid", "same"):
        raise _unsupported(layer, f"{layer.padding} padding")
    if max(dilations) == 1:
        return {**attributes, "auto_pad": "SAME_UPPER" if layer.padding == "same" else "VALID"}
    totals = [(size - 1) * step * (layer.padding == "same") for size, step in zip(sizes, dilations, strict=True)]
    return {**attributes, "dilations": dilations, "pads": _split(totals)}


def _split(totals: list[int]) -> list[int]:
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _convolution(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    return to.node(
        "Conv", [x, to.weight(layer.kernel), *to.bias(layer)], group=layer.groups, **_window(layer, layer.kernel_size)
    )


def _depthwise(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    separable = hasattr(layer, "pointwise_kernel")
    kernel = to.weight(layer.depthwise_kernel if separable else layer.kernel, (*layer.kernel_size, 1, -1))
    x = to.node(
        "Conv",
        [x, kernel, *([] if separable else to.bias(layer))],
        group=shape[-1],
        **_window(layer, layer.kernel_size),
    )
    return to.node("Conv", [x, to.weight(layer.pointwise_kernel), *to.bias(layer)]) if separable else x


def _transposed(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    axes = zip(layer.kernel_size, layer.dilation_rate, layer.strides, strict=True)
    overlaps = [(size - 1) * step + 1 - stride for size, step, stride in axes]
    return to.node(
        "ConvTranspose",
        [x, to.weight(layer.kernel), *to.bias(layer)],
        strides=layer.strides,
        dilations=layer.dilation_rate,
        pads=_split([max(overlap, 0) * (layer.padding == "same") for overlap in overlaps]),
        output_padding=[max(-overlap, 0) for overlap in overlaps],
    )


def _dense(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    rank = len(shape)
    if rank == 2:
        return to.node("Gemm", [x, to.weight(layer.kernel), *to.bias(layer)])
    return to.node("Conv", [x, to.weight(layer.kernel, (1,) * (rank - 2) + tuple(layer.kernel.shape)), *to.bias(layer)])


def _batch_norm(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    if not layer.trainable:  # Keras then uses the stored statistics in training too.
        mean, variance = (to.channel_weight(each, len(shape)) for each in (layer.moving_mean, layer.moving_variance))
        deviation = to.node("Sqrt", [to.node("Add", [variance, to.constant(layer.epsilon)])])
        return _scaled(to, layer, to.node("Div", [to.node("Sub", [x, mean]), deviation]), len(shape))
    inputs = [x, *_scale_and_offset(to, layer, shape), to.weight(layer.moving_mean), to.weight(layer.moving_variance)]
    return to.node("BatchNormalization", inputs, epsilon=layer.epsilon, momentum=layer.momentum)


def _scale_and_offset(to: _Converter, layer: Any, shape: tuple[int, ...]) -> list[str]:
    return [
        to.weight(layer.gamma) if layer.scale else to.constant(np.ones(shape[-1])),
        to.weight(layer.beta) if layer.center else to.constant(np.zeros(shape[-1])),
    ]


def _scaled(to: _Converter, layer: Any, x: str, rank: int) -> str:
    x = to.node("Mul", [x, to.channel_weight(layer.gamma, rank)]) if layer.scale else x
    return to.node("Add", [x, to.channel_weight(layer.beta, rank)]) if layer.center else x


def _require_last_axis(layer: Any, shape: tuple[int, ...]) -> None:
    if [axis % len(shape) for axis in np.ravel(layer.axis)] != [len(shape) - 1]:
        raise _unsupported(layer, "a normalisation along another axis than the last")


def _group_norm(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    _require_last_axis(layer, shape)
    grouped = to.node("Reshape", [x, to.constant([0, layer.groups, -1], np.int64)])
    plain = [to.constant(np.full(layer.groups, value)) for value in (1, 0)]
    normal = to.node("InstanceNormalization", [grouped, *plain], epsilon=layer.epsilon)
    return _scaled(to, layer, to.node("Reshape", [normal, to.node("Shape", [x])]), len(shape))


def _layer_norm(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    _require_last_axis(layer, shape)
    if getattr(layer, "rms_scaling", False):
        raise _unsupported(layer, "rms_scaling")
    inputs = [_channels_last(to, x, len(shape)), *_scale_and_offset(to, layer, shape)]
    return _channels_first(to, to.node("LayerNormalization", inputs, epsilon=layer.epsilon), len(shape))


def _normalization(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    if layer.axis:
        _require_last_axis(layer, shape)
    mean, variance = (np.ravel(keras.ops.convert_to_numpy(each)) for each in (layer.mean, layer.variance))
    offset = to.by_channel(mean, len(shape))
    deviation = to.by_channel(np.maximum(np.sqrt(variance), keras.config.epsilon()), len(shape))
    if layer.invert:
        return to.node("Add", [to.node("Mul", [x, deviation]), offset])
    return to.node("Div", [to.node("Sub", [x, offset]), deviation])


def _prelu(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    slope, rank = to.weight(layer.alpha), len(layer.alpha.shape)
    if rank > 1:  # From the order of a kernel's axes to that of an image's.
        slope = to.node("Transpose", [slope], perm=[1, 0] if rank == 2 else [0, *range(2, rank), 1])
    return to.node("PRelu", [x, slope])


def _resizing(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    if layer.interpolation not in _RESIZE_MODES or layer.crop_to_aspect_ratio or layer.pad_to_aspect_ratio:
        raise _unsupported(layer, "a Resizing that crops or pads, or is neither nearest nor bilinear")
    sizes = to.node(
        "Concat", [to.node("Shape", [x], end=2), to.constant([layer.height, layer.width], np.int64)], axis=0
    )
    mode = _RESIZE_MODES[layer.interpolation]
    return to.node("Resize", [x, "", "", sizes], mode=mode, nearest_mode="round_prefer_ceil")


def _relu(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    x = to.node("LeakyRelu", [x], alpha=float(layer.negative_slope)) if layer.negative_slope else to.node("Relu", [x])
    return x if getattr(layer, "max_value", None) is None else to.node("Clip", [x, "", to.constant(layer.max_value)])


def _upsampling(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    if (method := getattr(layer, "interpolation", "nearest")) not in _RESIZE_MODES:
        raise _unsupported(layer, f"{method} upsampling")
    return to.node("Resize", [x, "", to.constant([1, 1, *np.ravel(layer.size)])], mode=_RESIZE_MODES[method])


def _padding(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    before, after = np.reshape(layer.padding, (-1, 2)).T
    return to.node("Pad", [x, to.constant([0, 0, *before, 0, 0, *after], np.int64)])


def _cropping(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    before, after = np.reshape(layer.cropping, (-1, 2)).T
    bounds = (before, [-cut or 2**62 for cut in after], range(2, len(shape)))
    return to.node("Slice", [x, *(to.constant(bound, np.int64) for bound in bounds)])


def _global_pooling(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    x = to.node("GlobalMaxPool" if "Max" in type(layer).__name__ else "GlobalAveragePool", [x])
    return x if layer.keepdims else to.node("Flatten", [x])


def _channels_last(to: _Converter, x: str, rank: int) -> str:
    return x if rank < 3 else to.node("Transpose", [x], perm=[0, *range(2, rank), 1])


def _channels_first(to: _Converter, x: str, rank: int) -> str:
    return x if rank < 3 else to.node("Transpose", [x], perm=[0, rank - 1, *range(1, rank - 1)])


def _reshape(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    wanted = [0, *getattr(layer, "target_shape", [-1])]
    x = to.node("Reshape", [_channels_last(to, x, len(shape)), to.constant(wanted, np.int64)])
    return _channels_first(to, x, len(wanted))


def _rescaling(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    scale, offset = (to.by_channel(part, len(shape)) for part in (layer.scale, layer.offset))
    return to.node("Add", [to.node("Mul", [x, scale]), offset])


def _dropout(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    noise = (None, *[1] * (len(shape) - 2), None) if "Spatial" in type(layer).__name__ else layer.noise_shape
    if noise is None:
        return to.node("Dropout", [x, to.constant(layer.rate)])
    # Whole channels or samples are dropped. Other runtimes pass a Dropout by, and so multiply by ones.
    noise = (1,) * (len(shape) - len(noise)) + tuple(noise)
    shared = to.constant([size == 1 for size in (noise[0], noise[-1], *noise[1:-1])], bool)
    sizes = to.node("Where", [shared, to.constant(1, np.int64), to.node("Shape", [x])])
    ones = to.node("Expand", [to.constant(1), sizes])
    return to.node("Mul", [x, to.node("Dropout", [ones, to.constant(layer.rate)])])


# By the name of the class, without 1D, 2D or 3D.
_LAYERS: dict[str, Callable[[_Converter, Any, str, tuple[int, ...]], str]] = {
    "Conv": _convolution,
    "DepthwiseConv": _depthwise,
    "SeparableConv": _depthwise,
    "ConvTranspose": _transposed,
    "Dense": _dense,
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "Normalization": _normalization,
    "PReLU": _prelu,
    "Resizing": _resizing,
    "Activation": lambda to, layer, x, shape: x,
    "Identity": lambda to, layer, x, shape: x,
    "ReLU": _relu,
    "LeakyReLU": _relu,
    "ELU": lambda to, layer, x, shape: to.node("Elu", [x], alpha=float(layer.alpha)),
    "Softmax": lambda to, layer, x, shape: to.node("Softmax", [x], axis=_axis(layer.axis, len(shape))),
    "MaxPooling": lambda to, layer, x, shape: to.node("MaxPool", [x], **_window(layer, layer.pool_size)),
    "AveragePooling": lambda to, layer, x, shape: to.node("AveragePool", [x], **_window(layer, layer.pool_size)),
    "GlobalMaxPooling": _global_pooling,
    "GlobalAveragePooling": _global_pooling,
    "UpSampling": _upsampling,
    "ZeroPadding": _padding,
    "Cropping": _cropping,
    "Flatten": _reshape,
    "Reshape": _reshape,
    "Rescaling": _rescaling,
    "Dropout": _dropout,
    "SpatialDropout": _dropout,
}


def convert(model: Any) -> Any:
    """Gives an onnx.ModelProto that takes and gives what the model does, and trains as it would."""
    _require_plain_training(model)
    return _model_of(model)


def _model_of(model: Any) -> Any:
    if len(getattr(model, "inputs", None) or []) != 1:
        raise _unsupported(model, "a model that is subclassed, not built, or has several inputs")

    def port(name: str, tensor: Any) -> Any:
        shape = [size or f"{name}_{axis}" for axis, size in enumerate(tensor.shape)]
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    to = _Converter(model)
    results = to.model(model, [_channels_first(to, "input", len(model.inputs[0].shape))])
    outputs = []
    for number, (result, tensor) in enumerate(zip(results, model.outputs, strict=True)):
        name = f"output_{number}" if number > 0 else "output"
        to.nodes.append(helper.make_node("Identity", [_channels_last(to, result, len(tensor.shape))], [name]))
        outputs.append(port(name, tensor))
    graph = helper.make_graph(
        to.nodes, model.name, [port("input", model.inputs[0])], outputs, list(to.tensors.values())
    )
    graph.value_info.extend(to.tags.values())
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="ortrain")


def load_weights(model: Any, weights: dict[str, Array]) -> None:
    expected = {tensor.name.rpartition(":")[2]: tuple(tensor.dims) for tensor in _model_of(model).graph.initializer}
    trained = {name.rpartition(":")[2]: values for name, values in weights.items()}
    # What was frozen at the export is not among the trained weights.
    needed = {str(number) for number, weight in enumerate(model.weights) if weight.trainable} & expected.keys()
    if needed - trained.keys() or any(expected.get(number) != values.shape for number, values in trained.items()):
        raise Error(
            "the weights are not this model's. Give the model that ortrain.export() was given, "
            "and train without restore_biases."
        )
    variables = model.weights
    for number, values in trained.items():
        variable = variables[int(number)]
        variable.assign((np.moveaxis(values, (0, 1), (-1, -2)) if values.ndim > 2 else values).reshape(variable.shape))
