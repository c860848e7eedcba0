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
_MERGES = {"Add": "Add", "Subtract": "Sub", "Multiply": "Mul", "TrueDivide": "Div", "Maximum": "Max", "Minimum": "Min"}


def _unsupported(layer: Any, what: str = "") -> Error:
    return Error(
        f"ortrain.export() cannot convert {what or type(layer).__name__} in the layer '{layer.name}'. "
        "The script models/export/from_keras.py takes any layer, but its weights cannot be loaded back."
    )


def _axis(axis: int, rank: int) -> int:
    """Where an axis of Keras's lies with channels first."""
    order: list[int] = [0, *range(2, rank), 1]
    return order[axis]


class _Converter:
    def __init__(self, model: Any) -> None:
        self.nodes: list[Any] = []
        self.tensors: dict[str, Any] = {}
        self._numbers = {id(weight): number for number, weight in enumerate(model.weights)}
        self._scope = ""

    def node(self, kind: str, inputs: list[str], **attributes: Any) -> str:
        name = f"{self._scope}/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, values: Any, dtype: Any = np.float32) -> str:
        return self.node("Constant", [], value=numpy_helper.from_array(np.asarray(values, dtype)))

    def weight(self, variable: Any, shape: tuple[int, ...] | None = None) -> str:
        """Its name ends in its place among the model's weights, since Keras numbers layers anew in each build."""
        name = f"{variable.path}:{self._numbers[id(variable)]}"
        values = np.asarray(variable.numpy(), np.float32).reshape(shape or variable.shape)
        self.tensors[name] = numpy_helper.from_array(
            np.moveaxis(values, (-1, -2), (0, 1)) if values.ndim > 2 else values, name
        )
        return name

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
                given = [
                    names[id(x)] if id(x) in names else self.constant(x)
                    for x in keras.tree.flatten(node.arguments.args)
                ]
                results = self.layer(node.operation, given, node.input_tensors[0].shape)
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
    scale = to.weight(layer.gamma) if layer.scale else to.constant(np.ones(shape[-1]))
    offset = to.weight(layer.beta) if layer.center else to.constant(np.zeros(shape[-1]))
    inputs = [x, scale, offset, to.weight(layer.moving_mean), to.weight(layer.moving_variance)]
    return to.node("BatchNormalization", inputs, epsilon=layer.epsilon, momentum=layer.momentum)


def _relu(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    x = to.node("LeakyRelu", [x], alpha=float(layer.negative_slope)) if layer.negative_slope else to.node("Relu", [x])
    return x if getattr(layer, "max_value", None) is None else to.node("Clip", [x, "", to.constant(layer.max_value)])


def _upsampling(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    modes = {"nearest": "nearest", "bilinear": "linear"}
    if (method := getattr(layer, "interpolation", "nearest")) not in modes:
        raise _unsupported(layer, f"{method} upsampling")
    return to.node("Resize", [x, "", to.constant([1, 1, *np.ravel(layer.size)])], mode=modes[method])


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
    scale, offset = (
        to.constant(np.reshape(part, (-1,) + (1,) * (len(shape) - 2))) for part in (layer.scale, layer.offset)
    )
    return to.node("Add", [to.node("Mul", [x, scale]), offset])


def _dropout(to: _Converter, layer: Any, x: str, shape: tuple[int, ...]) -> str:
    return to.node("Dropout", [x, to.constant(layer.rate)])


# By the name of the class, without 1D, 2D or 3D.
_LAYERS: dict[str, Callable[[_Converter, Any, str, tuple[int, ...]], str]] = {
    "Conv": _convolution,
    "DepthwiseConv": _depthwise,
    "SeparableConv": _depthwise,
    "ConvTranspose": _transposed,
    "Dense": _dense,
    "BatchNormalization": _batch_norm,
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
    "SpatialDropout": _dropout,  # ONNX drops single values only.
}


def convert(model: Any) -> Any:
    """Gives an onnx.ModelProto that takes and gives what the model does."""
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
    return helper.make_model_gen_version(
        graph, opset_imports=[helper.make_opsetid("", _OPSET)], producer_name="ortrain"
    )


def load_weights(model: Any, weights: dict[str, Array]) -> None:
    expected = {tensor.name.rpartition(":")[2]: tuple(tensor.dims) for tensor in convert(model).graph.initializer}
    trained = {name.rpartition(":")[2]: values for name, values in weights.items()}
    if expected != {number: values.shape for number, values in trained.items()}:
        raise Error(
            "the weights are not this model's. Give the model that ortrain.export() was given, "
            "and train without restore_biases."
        )
    variables = model.weights
    for number, values in trained.items():
        variable = variables[int(number)]
        variable.assign((np.moveaxis(values, (0, 1), (-1, -2)) if values.ndim > 2 else values).reshape(variable.shape))
