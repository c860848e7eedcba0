"""PyTorch models as ONNX, by a trace that keeps what training needs."""

import copy
import functools
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn
from torch.nn import functional

from . import draws
from .common import ExportError, flatten, require, tag, warn_of_lost_training

require("onnx", "torch")

Examples = tuple[torch.Tensor, ...]

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# Their mode only says whether they draw.
_RANDOM_LAYERS = (nn.modules.dropout._DropoutNd, nn.RReLU, nn.MultiheadAttention)
# How many leading axes have draws of their own; None for all.
_DROPOUT_AXES = {functional.dropout: None, functional.dropout1d: 2, functional.dropout2d: 2, functional.dropout3d: 2}
_ALPHA_DROPOUT_AXES = {functional.alpha_dropout: None, functional.feature_alpha_dropout: 2}
# The place of their dropout_p among the arguments.
_ATTENTIONS = {functional.scaled_dot_product_attention: 4, functional.multi_head_attention_forward: 10}


def _dropping_ones(x: torch.Tensor, axes: int | None = None) -> draws.Drop:
    if axes is None:
        ones = torch.eq(x, x).to(x.dtype)  # Not a constant, which would be as large as the image.
    else:
        ones = x.new_ones([x.shape[axis] if axis < axes else 1 for axis in range(x.dim())])
    return lambda rate: functional.dropout(ones, rate, training=True)


def _drop_whole(x: torch.Tensor, rate: float, axes: int) -> torch.Tensor:
    """Drops whole channels or samples. Other runtimes pass a Dropout by, and so multiply by ones."""
    dropped: torch.Tensor = _dropping_ones(x, axes)(rate)
    return x * dropped


Forms = tuple[Callable[[], Any], Callable[[], Any]]


def _forms_of_draw(function: Any, args: Any, kwargs: Any) -> Forms | None:
    """For a call that draws in a way that can be exported: as it is in inference, and as it is traced."""

    def call(**changes: Any) -> Callable[[], Any]:
        return lambda: function(*args, **{**kwargs, **changes})

    x = args[0] if args else None
    if function in _ATTENTIONS and kwargs.get("training", True):
        place = _ATTENTIONS[function]
        if len(args) > place and args[place]:
            return lambda: function(*args[:place], 0.0, *args[place + 1 :], **kwargs), call()
        return (call(dropout_p=0.0), call()) if kwargs.get("dropout_p") else None
    if not isinstance(x, torch.Tensor):
        return None
    if function is torch.randn_like and not kwargs:
        return lambda: torch.zeros_like(x), lambda: draws.normal(_dropping_ones(x), 1)
    if function is functional.rrelu and kwargs["training"]:
        ends = kwargs["lower"], kwargs["upper"]
        return call(training=False), lambda: torch.where(x > 0, x, x * draws.uniform(_dropping_ones(x), *ends))
    if function in _ALPHA_DROPOUT_AXES and kwargs["training"] and kwargs["p"]:
        return lambda: x, lambda: draws.alpha_dropout(_dropping_ones(x, _ALPHA_DROPOUT_AXES[function]), x, kwargs["p"])
    if function in _DROPOUT_AXES and kwargs["training"] and kwargs["p"]:
        axes = _DROPOUT_AXES[function]
        return lambda: x, call() if axes is None else lambda: _drop_whole(x, kwargs["p"], axes)
    return None


class _StochasticDepth(nn.Module):
    def __init__(self, rate: float, axes: int) -> None:
        super().__init__()
        self.rate, self.axes = rate, axes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _drop_whole(x, self.rate, self.axes) if self.rate else x


def _replace_stochastic_depth(layer: nn.Module) -> nn.Module:
    kind = type(layer).__name__
    if kind == "StochasticDepth" and hasattr(layer, "mode"):  # torchvision's
        return _StochasticDepth(layer.p, 1 if layer.mode == "row" else 0)
    if kind == "DropPath" and hasattr(layer, "drop_prob"):  # timm's and MONAI's
        if layer.drop_prob and not getattr(layer, "scale_by_keep", True):
            raise ExportError("a DropPath with scale_by_keep=False cannot be exported. Set it to True.")
        return _StochasticDepth(layer.drop_prob, 1)
    for name, child in list(layer._modules.items()):
        if child is not None and (replaced := _replace_stochastic_depth(child)) is not child:
            setattr(layer, name, replaced)
    return layer


class _Calls(torch.overrides.TorchFunctionMode):
    """Sees draws as functions too, and what is stacked. With `drops` false, nothing is drawn that can be exported."""

    def __init__(self, drops: bool, fixed_statistics: set[int]) -> None:
        super().__init__()
        self._drops, self._fixed_statistics = drops, fixed_statistics
        self.draws = 0
        self.opset = 17  # More runtimes read it than a later one.
        self._stacks: dict[int, tuple[torch.Tensor, list[torch.Tensor]]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if forms := _forms_of_draw(function, args, kwargs):
            self.draws += 1
            return forms[self._drops]()
        if function in _DROPOUT_AXES or function in _ALPHA_DROPOUT_AXES:
            return args[0]
        if function is functional.batch_norm and args[1] is not None:
            if id(args[1]) in self._fixed_statistics:
                return _fixed_batch_norm(*args, **kwargs)
            kwargs = {**kwargs, "training": False}  # Or the trace would move the statistics.
        if function is functional.affine_grid or (function is functional.grid_sample and args[0].dim() == 5):
            self.opset = 20
        result = function(*args, **kwargs)
        if function is torch.stack and args:
            self._stacks[id(result)] = result, list(args[0])
        return result

    def unstacked(self, outputs: Any) -> list[torch.Tensor]:
        """MONAI's DynUNet, for one, stacks the outputs of deep supervision."""
        return [part for one in flatten(outputs) for part in self._stacks.get(id(one), (one, [one]))[1]]


def _fixed_batch_norm(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: float, **_: Any) -> Any:
    """As arithmetic, since ortrain would give a BatchNormalization the statistics of the batch."""
    shape = (-1,) + (1,) * (x.dim() - 2)
    x = (x - mean.reshape(shape)) / (variance.reshape(shape) + eps).sqrt()
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _set_training(model: nn.Module, names: set[str]) -> None:
    for name, layer in model.named_modules():
        layer.training = name in names or isinstance(layer, _RANDOM_LAYERS)


@dataclass
class _Rehearsal:
    outputs: list[torch.Tensor] = field(default_factory=list)
    dropping: set[str] = field(default_factory=set)  # The layers whose draws can be exported.
    drawing: set[str] = field(default_factory=set)  # Those that make others.


def _rehearse(model: nn.Module, examples: Examples, training: set[str]) -> _Rehearsal:
    """With those layers in training mode, and every draw that can be exported as it is in inference."""
    model = copy.deepcopy(model)
    _set_training(model, training)
    found, calls, running, state = _Rehearsal(), _Calls(False, set()), [""], torch.get_rng_state()

    def cross(name: str | None, *_: Any) -> None:
        nonlocal state
        if not torch.equal(state, state := torch.get_rng_state()):
            found.drawing.add(running[-1])
        if calls.draws and not isinstance(model.get_submodule(running[-1]), _RANDOM_LAYERS):
            found.dropping.add(running[-1])
        calls.draws = 0
        if name is None:
            running.pop()
        else:
            running.append(name)

    for name, layer in model.named_modules():
        layer.register_forward_pre_hook(functools.partial(cross, name))
        layer.register_forward_hook(functools.partial(cross, None))
    with calls:
        found.outputs = calls.unstacked(model(*examples))
    return found


def _warn_of(layers: set[str]) -> None:
    warn_of_lost_training([f"'{name}'" if name else "the model" for name in sorted(layers)])


def _training_layers(model: nn.Module, examples: Examples) -> tuple[set[str], _Rehearsal]:
    """The layers that can be traced in training mode, and how the model behaves then."""
    norms = (nn.modules.batchnorm._NormBase, nn.RNNBase)
    training = {name for name, layer in model.named_modules() if not isinstance(layer, norms)}
    try:
        found = _rehearse(model, examples, training)
        if found.drawing:
            _warn_of(found.drawing)
            training -= found.drawing
            found = _rehearse(model, examples, training)
    except Exception:  # In training mode it may want targets, or a larger batch.
        _warn_of({""})
        return set(), _Rehearsal()
    return training, found


def _place_of(wanted: torch.Tensor, among: list[torch.Tensor]) -> int | None:
    def is_it(other: torch.Tensor) -> bool:
        return other.shape == wanted.shape and other.dtype == wanted.dtype and bool(torch.equal(other, wanted))

    return next((place for place, other in enumerate(among) if is_it(other)), None)


def _harmless(layers: set[str], model: nn.Module, examples: Examples, predicted: list[torch.Tensor]) -> set[str]:
    """Those of the layers whose training mode only adds draws, and so leaves the predictions as they are."""

    def are_harmless(tried: set[str]) -> bool:
        outputs = _rehearse(model, examples, tried).outputs
        return len(outputs) == len(predicted) and all(map(torch.equal, outputs, predicted))

    if not layers or are_harmless(layers):
        return layers
    kept = {name for name in layers if are_harmless({name})}
    _warn_of(layers - kept)
    return kept


def _traced_forward(model: nn.Module, examples: Examples, fixed: set[int]) -> Callable[..., Examples]:
    """Gives the outputs of inference, and after them those that exist only in training."""
    forward = model.forward
    with _Calls(False, set()):
        predicted = flatten(copy.deepcopy(model)(*examples))
    training, found = _training_layers(model, examples)
    trained = found.outputs
    places = [_place_of(output, trained) for output in predicted]
    dropping = _harmless(found.dropping, model, examples, predicted) if None in places else set()

    def run(layers: set[str], inputs: Examples) -> tuple[Any, _Calls]:
        _set_training(model, layers)
        with _Calls(True, fixed) as calls:
            return forward(*inputs), calls

    def both(*inputs: torch.Tensor) -> Examples:
        first = [] if None not in places else flatten(run(dropping, inputs)[0])
        if first and len(trained) <= len(first):
            return tuple(first)
        outputs, calls = run(training, inputs)
        outputs = calls.unstacked(outputs)
        if first:  # Inference ends in something of its own, such as a sigmoid.
            return (*first, *outputs[len(first) :])
        order = [*places, *(place for place in range(len(outputs)) if place not in places)]
        return tuple(outputs[place] for place in order if place is not None)

    return both


def _tag_tensors(graph: onnx.GraphProto, model: nn.Module) -> None:
    """So that parameters train wherever they are used, and frozen ones and buffers nowhere."""
    tensors = {
        **dict(model.named_buffers(remove_duplicate=False)),
        **dict(model.named_parameters(remove_duplicate=False)),
    }
    stored = {tensor.name: tensor for tensor in graph.initializer}
    # The exporter keeps one of several equal tensors, of which only some may be frozen.
    for node in [node for node in graph.node if node.op_type == "Identity" and node.input[0] in stored]:
        if node.output[0] in tensors and tensors[node.output[0]] is not tensors.get(node.input[0]):
            graph.initializer.append(stored[node.input[0]])
            graph.initializer[-1].name = node.output[0]
            graph.node.remove(node)
    for tensor in graph.initializer:
        if tensor.name in tensors:
            tag(graph, tensor, tensors[tensor.name].requires_grad)


def _traced(model: nn.Module, examples: Examples, **options: Any) -> onnx.ModelProto:
    file = io.BytesIO()
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        # PyTorch hides those that its own layers cause, but here all calls seem to come from _Calls.
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=__name__)
        warnings.simplefilter("ignore", DeprecationWarning)
        mode = torch.onnx.TrainingMode.PRESERVE
        torch.onnx.export(model, examples, file, dynamo=False, training=mode, do_constant_folding=False, **options)
    return onnx.load_from_string(file.getvalue())


def convert(model: nn.Module, examples: Examples, free_sizes: bool = True) -> onnx.ModelProto:
    model = copy.deepcopy(model)
    # A BatchNorm in evaluation mode, within a model in training mode, has been frozen on purpose.
    norms = [layer for layer in model.modules() if isinstance(layer, _BATCH_NORMS)]
    fixed = {id(layer.running_mean) for layer in norms if model.training and not layer.training}
    model.eval()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        if not isinstance(model, torch.jit.ScriptModule):
            model = _replace_stochastic_depth(model)
            model.forward = _traced_forward(model, examples, fixed)
        with _Calls(False, set()) as calls:
            outputs = flatten(model(*examples))
    inputs = {"input" if i == 0 else f"input{i + 1}": one.dim() for i, one in enumerate(examples)}
    results = {"output" if i == 0 else f"output{i + 1}": one.dim() for i, one in enumerate(outputs)}
    free = {
        name: {axis: f"{name}_{axis}" for axis in range(rank) if axis == 0 or (free_sizes and axis > 1)}
        for name, rank in (inputs | results).items()
    }
    exported = _traced(
        model,
        examples,
        opset_version=calls.opset,
        input_names=list(inputs),
        output_names=list(results),
        dynamic_axes=free,
    )
    if unused := inputs.keys() - {port.name for port in exported.graph.input}:
        raise ExportError(f"the outputs do not depend on '{min(unused)}'. Leave it out of the example.")
    # Without its training_mode input, Dropout does nothing in other runtimes.
    modes = set()
    for node in exported.graph.node:
        if node.op_type == "Dropout":
            modes.update(node.input[2:])
            del node.input[2:]
    modes -= {name for node in exported.graph.node for name in node.input}
    for node in [node for node in exported.graph.node if node.op_type == "Constant" and node.output[0] in modes]:
        exported.graph.node.remove(node)
    _tag_tensors(exported.graph, model)
    # MONAI's loaders give a volume as X, Y, Z: the transpose of how it is stored.
    classes = {kind for layer in model.modules() for kind in type(layer).__mro__}
    if examples[0].dim() == 5 and any(kind.__module__.startswith("monai.networks.nets") for kind in classes):
        exported.metadata_props.add(key="ortrain.preparation", value="axes=xyz")
    return exported


def export(model: nn.Module, example: torch.Tensor | Examples, path: Path | str, free_sizes: bool = True) -> None:
    """`example` is one batch, channels first, or a tuple with one for each input. The model is left as it is."""
    onnx.save(convert(model, example if isinstance(example, tuple) else (example,), free_sizes), path)
