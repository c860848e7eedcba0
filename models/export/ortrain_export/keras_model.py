"""Keras 3 models as ONNX, on any back end, so that every weight stays itself and can go back."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import onnx

from .common import ExportError, flatten, warn_of_lost_training
from .keras_graph import Graph, Unsupported, Value, from_stored, is_weight, port
from .keras_layers import LAYERS, RESTATED, drop
from .keras_ops import OPERATIONS
from .keras_tensorflow import convert_layer

# The layers of keras.applications and KerasHub, and where each has its rate.
_STOCHASTIC_DEPTH = {"StochasticDepth": "drop_path_rate", "DropPath": "rate"}
# Those that do not take symbolic tensors.
_BACK_END_ACTIVATIONS = ((keras.activations.hard_silu, "HardSwish"), (keras.activations.mish, "Mish"))


def _graph_of(layer: Any) -> Any:
    """The functional model that it is or holds. None for any other."""
    graph = getattr(layer, "_functional", layer)
    return graph if isinstance(graph, keras.Function) and type(layer).call.__module__.startswith("keras.") else None


def _builtin_name(layer: Any) -> str:
    """Of the class of Keras's own that does the layer's work, without 1D, 2D or 3D."""
    for kind in type(layer).__mro__:
        if kind.__module__.startswith("keras."):
            return re.sub(r"\dD", "", kind.__name__)
        if {"call", "convolution_op"} & vars(kind).keys():
            break
    return ""


def _training_parameter(layer: Any) -> inspect.Parameter | None:
    return inspect.signature(type(layer).call).parameters.get("training")


def _nodes_leading_to(outputs: list[Any], known: Mapping[int, Value]) -> Iterator[Any]:
    """Each node after those that it reads. The caller makes its outputs known."""
    waiting = outputs[::-1]
    while waiting:
        if id(waiting[-1]) in known:
            waiting.pop()
            continue
        operation, index, _ = waiting[-1]._keras_history
        node = operation._inbound_nodes[index]
        if missing := [x for x in node.input_tensors if id(x) not in known]:
            waiting += missing[::-1]
        else:
            yield node


def _live_batch_norms(layer: Any) -> list[Any]:
    return [
        one for one in layer._flatten_layers() if isinstance(one, keras.layers.BatchNormalization) and one.trainable
    ]


class _Converter:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.to = Graph()
        self.lost: dict[str, None] = {}

    def follow(self, outputs: list[Any], known: dict[int, Value]) -> list[Value]:
        """Converts what lies between Keras's symbolic tensors and those that are known."""
        for node in _nodes_leading_to([x for x in outputs if isinstance(x, keras.KerasTensor)], known):
            args, kwargs = node.arguments.fill_in(known)
            if isinstance(node.operation, keras.Layer):
                results = self.layer(node.operation, args, kwargs)
            elif (name := type(node.operation).__name__) in OPERATIONS:
                results = flatten(OPERATIONS[name](self.to, node.operation, *args, **kwargs))
            else:
                raise Unsupported(f"the operation {name}")
            known |= {id(x): Value(result.name, x.shape) for x, result in zip(node.outputs, results, strict=True)}
        return [known[id(x)] if id(x) in known else self.to.value(x) for x in outputs]

    def trace(self, function: Callable[..., Any], args: Any, kwargs: Any, layer: Any = None) -> list[Value]:
        """Calls it on symbolic tensors. The layer's own weights are such too, or arithmetic on them would be lost."""
        known, symbols = {}, []

        def symbol(x: Any) -> Any:
            if not isinstance(x, Value):
                return x
            symbols.append(keras.KerasTensor(x.shape))
            known[id(symbols[-1])] = x
            return symbols[-1]

        own = vars(layer) if layer is not None else {}
        weights = {name: x for name, x in own.items() if is_weight(x) and x.trainable}
        args, kwargs = keras.tree.map_structure(symbol, (args, kwargs))
        own |= {name: symbol(self.to.value(x)) for name, x in weights.items()}
        try:
            outputs = function(*args, **kwargs)
        except Exception as error:
            raise Unsupported.because("code that does not run on symbolic tensors", error) from error
        finally:
            own |= weights
        return self.follow(flatten(outputs) if layer is self.model else keras.tree.flatten(outputs), known)

    def custom(self, layer: Any, args: Any, kwargs: Any) -> list[Value]:
        """For the model itself, the outputs that exist only in training come last."""
        if _training_parameter(layer) is None:
            return self.trace(layer.call, args, kwargs, layer)
        results = self.trace(layer.call, args, {**kwargs, "training": None}, layer)
        if not self.to.training:
            return results
        try:
            trained = self.trace(layer.call, args, {**kwargs, "training": True}, layer)
        except (Unsupported, ExportError):
            trained = []
        if layer is self.model and len(trained) > len(results):
            others = [x for x in trained if x.name not in {result.name for result in results}]
            return results + others[len(results) - len(trained) :]
        if trained and trained != results and self.only_drops_in_training(layer, args, kwargs):
            return trained
        if not trained or (layer is not self.model and trained != results):
            self.lost[f"'{layer.name}'"] = None
        return results

    def only_drops_in_training(self, layer: Any, args: Any, kwargs: Any) -> bool:
        """As with `if training: x = self.dropout(x)`. Without dropout both its passes are then the same work."""
        with mock.patch.object(self.to, "training", False):
            passes = [self.trace(layer.call, args, {**kwargs, "training": mode}, layer) for mode in (None, True)]
        return passes[0] == passes[1]

    def builtin(self, layer: Any, name: str, x: Value) -> list[Value]:
        x = LAYERS[name](self.to, layer, x)
        activation = getattr(layer, "activation", None)
        for function, kind in _BACK_END_ACTIVATIONS:
            if activation is function:
                return [self.to.pointwise(kind, x)]
        return [x] if activation is None else self.trace(activation, [x], {})

    def body(self, layer: Any, args: Any, kwargs: Any) -> list[Value]:
        given = [x for x in keras.tree.flatten([args, kwargs.get("inputs")]) if isinstance(x, Value)]
        name, rate = _builtin_name(layer), _STOCHASTIC_DEPTH.get(type(layer).__name__, "")
        if (graph := _graph_of(layer)) is not None:
            return self.follow(graph.outputs, dict(zip(map(id, graph.inputs), given, strict=True)))
        if name in LAYERS:
            if any(isinstance(x, Value) for x in [*given[1:], kwargs.get("mask")]):
                raise Unsupported("a mask")
            return self.builtin(layer, name, given[0])
        if name in RESTATED:
            return self.trace(RESTATED[name], [layer, *args], {k: v for k, v in kwargs.items() if k != "training"})
        if hasattr(layer, rate):
            return [drop(self.to, given[0], getattr(layer, rate), [None] + [1] * (given[0].rank - 1))]
        if name.startswith("Random") and name != "RandomCrop":
            if self.to.training:
                self.lost[f"'{layer.name}'"] = None
            return given
        try:
            return self.custom(layer, args, kwargs)
        except Unsupported:
            if keras.backend.backend() != "tensorflow":
                raise
        if self.to.training and (norms := _live_batch_norms(layer)):
            raise ExportError(
                f"the layer '{layer.name}' calls TensorFlow itself, so its '{norms[0].name}' could not follow the "
                "statistics of its batches. Write it with keras.ops, or set that one's .trainable to False."
            )
        if self.to.training and len(layer.variables) > len(layer.weights):  # The rest are the state of random draws.
            self.lost[f"'{layer.name}'"] = None
        return convert_layer(self.to, layer, args, {k: v for k, v in kwargs.items() if k != "training"})

    def layer(self, layer: Any, args: Any, kwargs: Any) -> list[Value]:
        # Before Keras 3.16, a default of False was recorded as if it had been given.
        parameter = _training_parameter(layer)
        is_off = kwargs.get("training") is False and parameter is not None and parameter.default is not False
        with mock.patch.multiple(self.to, scope=layer.name, training=self.to.training and not is_off):
            try:
                return self.body(layer, args, kwargs)
            except Unsupported as error:
                raise ExportError(
                    f"cannot convert {error} in the layer '{layer.name}' ({type(layer).__name__}). Write it with "
                    "Keras's layers and keras.ops, and give the input a fixed size if it reads sizes."
                ) from error


def _require_plain_training(model: Any) -> None:
    parts = [(weight.path, weight) for weight in model.trainable_weights]
    parts += [(layer.name, layer) for layer in model._flatten_layers()]
    for name, part in parts:
        for rule in ("regularizer", "constraint", "activity_regularizer"):
            if getattr(part, rule, None) is not None:
                raise ExportError(
                    f"'{name}' has a {type(getattr(part, rule)).__name__} as its {rule}, which would not be applied. "
                    f"Set its .{rule} to None. For an L2 of x on all weights, train with a weight decay of 2x."
                )


def _convert(model: Any, tensors: list[Any]) -> tuple[onnx.ModelProto, list[str]]:
    converter = _Converter(model)
    names = [x.name for x in tensors] if len(tensors) > 1 else ["input"]
    ports = [
        port(name, x.shape, "float32" if "float" in x.dtype else x.dtype)
        for name, x in zip(names, tensors, strict=True)
    ]
    values = []
    for name, x in zip(names, tensors, strict=True):
        value = Value(name, x.shape)
        if "float" not in x.dtype:
            value = Value(converter.to.node("Cast", [value], to=onnx.TensorProto.FLOAT).name, x.shape)
        values.append(value)
    if (graph := _graph_of(model)) is None:
        results = converter.layer(model, [values if len(values) > 1 else values[0]], {})
    else:
        arranged = dict(zip(map(id, tensors), values, strict=True))
        found = converter.layer(model, [[arranged[id(x)] for x in graph.inputs]], {})
        results = [found[[id(y) for y in graph.outputs].index(id(x))] for x in flatten(graph.output)]
    exported = converter.to.finish(model, ports, results)

    _require_plain_training(model)
    stored = {tensor.name.rpartition(":")[2] for tensor in exported.graph.initializer}
    for number, weight in enumerate(model.weights):
        if weight.trainable and str(number) not in stored:
            raise ExportError(
                f"cannot see how the outputs follow from the weight '{weight.path}', so it would not train. "
                "Use it in the call() of its own layer, or set its .trainable to False."
            )
    return exported, list(converter.lost)


def convert(model: Any, examples: Sequence[Any] = ()) -> tuple[onnx.ModelProto, list[str]]:
    """Also names the layers whose work in training is left out. A subclassed model needs an example of each input."""
    if (graph := _graph_of(model)) is not None:
        return _convert(model, flatten(graph.input))
    if not examples:
        raise ExportError(f"the model '{model.name}' is subclassed or not built, and so needs an example of its input.")

    def inputs(shape_of: Callable[[Any], list[int | None]]) -> list[Any]:
        names = ["input", *(f"input{number + 2}" for number in range(len(examples) - 1))]
        return [keras.KerasTensor(shape_of(x), name=name) for name, x in zip(names, examples, strict=True)]

    def free(x: Any) -> list[int | None]:
        channels = 1 if keras.config.image_data_format() == "channels_first" else x.ndim - 1
        return [size if axis == channels > 0 else None for axis, size in enumerate(x.shape)]

    predict(model, examples)  # Which builds it.
    try:
        return _convert(model, inputs(free))
    except ExportError:
        return _convert(model, inputs(lambda x: [None, *x.shape[1:]]))


def predict(model: Any, examples: Sequence[Any]) -> list[Any]:
    """The inputs and outputs are in the order of the exported file's."""
    graph = _graph_of(model)
    if graph is not None and len(graph.inputs) != len(examples):
        raise ExportError(f"the model has {len(graph.inputs)} inputs. Give a tuple with an example of each.")
    given: Any = list(examples) if len(examples) > 1 else examples[0]
    if graph is not None and isinstance(graph.input, dict):
        given = dict(zip(graph.input, examples, strict=True))
    outputs = model(keras.tree.map_structure(keras.ops.convert_to_tensor, given), training=False)
    if graph is not None and isinstance(outputs, dict):
        outputs = [outputs[key] for key in graph.output]
    return [keras.ops.convert_to_numpy(output) for output in flatten(outputs)]


def export(model: Any, path: Path | str, example: Any = None) -> None:
    """`example` is only for a subclassed model: one batch, or a tuple with one for each input."""
    examples = () if example is None else example if isinstance(example, tuple) else (example,)
    exported, lost = convert(model, examples)
    warn_of_lost_training(lost)
    onnx.save(exported, path)


def _fits(values: Any, shape: tuple[int, ...]) -> bool:
    """A depthwise kernel has its last two axes merged, and that of a Dense on images has axes of 1 in front."""
    is_alike: bool = values.shape[-len(shape) :] == shape or values.shape[:-1] == (*shape[:-2], 1)
    return is_alike and int(values.size) == math.prod(shape)


def load_weights(model: Any, weights: Mapping[str, Any]) -> None:
    variables = {str(number): variable for number, variable in enumerate(model.weights)}
    trained = {name.rpartition(":")[2]: from_stored(values) for name, values in weights.items()}
    # What was frozen at the export is not among the trained weights.
    needed = {number for number, variable in variables.items() if variable.trainable}
    if not needed <= trained.keys() <= variables.keys() or not all(
        _fits(values, tuple(variables[number].shape)) for number, values in trained.items()
    ):
        raise ExportError(
            "the weights are not this model's. Give the model that was exported, and train without restore_biases."
        )
    for number, values in trained.items():
        variables[number].assign(values.reshape(variables[number].shape))
