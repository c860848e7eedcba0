"""From PyTorch or Keras to a file that is fit for training, and the trained weights back."""

import copy
import os
import pathlib
import tempfile
import warnings
from typing import Any

import numpy as np

from ._core import Error
from ._data import Array, Path, as_array
from .model import Model

_TOLERANCE = 1e-3  # Of the output's largest value.


def _is_keras(model: Any) -> bool:
    # With its PyTorch back end a Keras model is a torch.nn.Module as well, so Keras is asked about first.
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if not packages & {"keras", "torch"}:
        raise Error(f"a {type(model).__name__} is neither a torch.nn.Module nor a Keras 3 model.")
    return "keras" in packages


def _first(outputs: Any) -> Array:
    if isinstance(outputs, dict):
        outputs = list(outputs.values())
    return _first(outputs[0]) if isinstance(outputs, tuple | list) else as_array(outputs)


def _export_pytorch(model: Any, example: Array, path: pathlib.Path) -> Array:
    import torch

    from . import from_pytorch  # type: ignore[attr-defined]  # The build adds it, from models/export.

    model = copy.deepcopy(model).cpu().float().eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        from_pytorch.export(model, torch.from_numpy(example), str(path))
    with torch.no_grad():
        return _first(model(torch.from_numpy(example)))


def _export_keras(model: Any, example: Array, path: pathlib.Path) -> Array:
    from . import keras_layers

    path.write_bytes(keras_layers.convert(model).SerializeToString())
    return _first(model.predict_on_batch(example))


def export(model: Any, example: Any, path: Path = "model.onnx") -> pathlib.Path:
    """Writes a PyTorch or Keras model so that BatchNorm, its momentum, dropout and biases survive.

    `example` is a batch of input. If the file's output for it is not the framework's, nothing is written.
    """
    target, example = pathlib.Path(path), as_array(example)
    with tempfile.TemporaryDirectory(prefix=".ortrain-", dir=target.parent) as folder:
        draft = pathlib.Path(folder) / target.name
        expected = (_export_keras if _is_keras(model) else _export_pytorch)(model, example, draft)
        got = Model(draft, devices="cpu:0", algorithm="direct").predict(example)
        if got.shape != expected.shape:
            raise Error(f"the exported model differs: its output is {got.shape}, and the framework's {expected.shape}.")
        if not (error := np.abs(got - expected).max()) <= _TOLERANCE * np.abs(expected).max():
            raise Error(
                f"the exported model differs from the framework's by up to {error:.3g}. "
                "Look for control flow, random draws or custom layers in it."
            )
        os.replace(draft, target)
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
        from . import keras_layers

        keras_layers.load_weights(model, weights)
    else:
        _load_pytorch(model, weights)
