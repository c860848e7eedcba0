"""From PyTorch or Keras to a file that is fit for training, and the trained weights back."""

import contextlib
import copy
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._core import Error
from ._data import Array, Path, as_array
from ._export import common
from .model import Model

_TOLERANCE = 1e-3  # Of the output's largest value.


def _is_keras(model: Any) -> bool:
    # With its PyTorch back end a Keras model is a torch.nn.Module as well, so Keras is asked about first.
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if not packages & {"keras", "torch"}:
        raise Error(f"a {type(model).__name__} is neither a torch.nn.Module nor a Keras 3 model.")
    return "keras" in packages


@contextlib.contextmanager
def _needing(framework: str) -> Iterator[None]:
    try:
        common.require("onnx", framework)
        yield
    except common.ExportError as error:
        raise Error(str(error)) from error


def _further_example(values: Any) -> NDArray[Any]:
    """Integers stay so, since they may be indices."""
    is_whole = "int" in str(getattr(values, "dtype", ""))
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values) if is_whole else as_array(values)


def _from_pytorch(model: Any, examples: list[NDArray[Any]], free_sizes: bool) -> tuple[Any, list[Array]]:
    with _needing("torch"):
        import torch

        from ._export import pytorch

        model, inputs = copy.deepcopy(model).cpu().float(), tuple(map(torch.tensor, examples))
        exported = pytorch.convert(model, inputs, free_sizes)
        with torch.no_grad():
            return exported, [as_array(output) for output in common.flatten(model.eval()(*inputs))]


def _from_keras(model: Any, examples: list[NDArray[Any]]) -> tuple[Any, list[Array]]:
    with _needing("keras"):
        from ._export import keras_model

        exported, lost = keras_model.convert(model, examples)
        if lost:
            raise Error(
                f"{common.describe_lost_training(lost)}. Take such layers out, or call them with training=False. "
                'In their place, fit() takes augment="flip,rotate,zoom" and the like, which moves the masks too.'
            )
        return exported, list(map(as_array, keras_model.predict(model, examples)))


def _require_close(name: str, got: Array, expected: Array) -> None:
    # An output that lists its pixels is read as an image.
    if got.shape != expected.shape and (expected.ndim != 3 or got.size != expected.size):
        raise Error(f"the exported model differs: its '{name}' is {got.shape}, and the framework's {expected.shape}.")
    if not (error := np.abs(got.reshape(expected.shape) - expected).max()) <= _TOLERANCE * np.abs(expected).max():
        raise Error(
            f"the exported model's '{name}' differs from the framework's by up to {error:.3g}. "
            "Look for control flow, random draws or custom layers in it."
        )


def _write_if_right(exported: Any, outputs: list[Array], examples: list[NDArray[Any]], target: pathlib.Path) -> None:
    with tempfile.TemporaryDirectory(prefix=".ortrain-", dir=target.parent) as folder:
        draft = pathlib.Path(folder, "model.onnx")
        draft.write_bytes(exported.SerializeToString())
        further: list[str] = []
        for port, values in zip(exported.graph.input[1:], examples[1:], strict=True):
            np.save(file := pathlib.Path(folder, f"{len(further)}.npy"), as_array(values))
            further.append(f"{port.name}={file}")
        for port, expected in zip(exported.graph.output, outputs, strict=False):
            loaded = Model(draft, devices="cpu:0", algorithm="direct", output=port.name)
            _require_close(port.name, loaded.predict(examples[0], input=further, prepared=True), expected)
        os.replace(draft, target)


def export(model: Any, example: Any, path: Path = "model.onnx") -> pathlib.Path:
    """Writes a PyTorch or Keras model with all that says how to train it.

    `example` is a batch of input, or a tuple with one for each input. If the file's outputs for it are not the
    framework's, nothing is written.
    """
    first, *others = example if isinstance(example, tuple) else (example,)
    examples = [as_array(first), *map(_further_example, others)]
    target = pathlib.Path(path)
    if _is_keras(model):
        _write_if_right(*_from_keras(model, examples), examples, target)
        return target
    try:
        _write_if_right(*_from_pytorch(model, examples, free_sizes=True), examples, target)
    except RuntimeError:  # It may take only the example's size, as with a position embedding or adaptive pooling.
        _write_if_right(*_from_pytorch(model, examples, free_sizes=False), examples, target)
    return target


def _load_pytorch(model: Any, weights: dict[str, Array]) -> None:
    import torch

    state = model.state_dict()
    strangers = [name for name, values in weights.items() if name not in state or state[name].shape != values.shape]
    if strangers:
        raise Error(
            f"the model has no tensors like {', '.join(strangers[:5])}. "
            "Give the model that ortrain.export() was given, and train without restore_biases."
        )
    model.load_state_dict({name: torch.from_numpy(values) for name, values in weights.items()}, strict=False)


def load_weights(model: Any, trained: Model | Path) -> None:
    """The inverse of `export`: puts trained weights and statistics into the original model, or changes nothing."""
    weights = (trained if isinstance(trained, Model) else Model(trained, devices="cpu:0")).weights()
    if _is_keras(model):
        with _needing("keras"):
            from ._export import keras_model

            keras_model.load_weights(model, weights)
    else:
        _load_pytorch(model, weights)
