"""A model on its devices. Options are those of the command line, with _ for -."""

import json
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _core

Path: TypeAlias = str | os.PathLike[str]
Array: TypeAlias = NDArray[np.float32]
Data: TypeAlias = Path | ArrayLike
Batches: TypeAlias = Iterable[Sequence[ArrayLike]]
Option: TypeAlias = Path | float | Sequence[Path | float] | None
Metrics: TypeAlias = dict[str, float]
_Pair: TypeAlias = tuple[str | Array, str | Array]

_COUNTS = ("epoch", "step", "samples")


class Callback:
    """Watches `Model.fit`. A method that returns True stops the run, which saves first."""

    def on_step(self, metrics: Metrics) -> bool | None:
        """Gets step, epoch, loss, learning_rate and seconds."""
        return None

    def on_epoch(self, metrics: Metrics) -> bool | None:
        """Gets the epoch's entry of the history."""
        return None


class _Progress(Callback):
    def on_epoch(self, metrics: Metrics) -> None:
        names = [f"{part}_{name}" for part in ("train", "val") for name in ("loss", "iou", "psnr")]
        scores = ", ".join(f"{name} {metrics[name]:.4g}" for name in names if name in metrics)
        print(f"epoch {metrics['epoch']}: {scores}, {metrics['images_per_second']:.1f} images/s", flush=True)


class _Listener:
    """What the native code calls."""

    def __init__(self, callbacks: Sequence[Callback] = ()) -> None:
        self._callbacks = callbacks
        self._stops = False

    def on_step(self, metrics: Metrics) -> None:
        for callback in self._callbacks:
            self._stops |= bool(callback.on_step(_with_counts(metrics)))

    def on_epoch(self, metrics: Metrics) -> None:
        for callback in self._callbacks:
            self._stops |= bool(callback.on_epoch(_with_counts(metrics)))

    def on_message(self, message: bytes, is_warning: bool) -> None:
        if is_warning:
            warnings.warn(message.decode(errors="replace"), stacklevel=3)
        else:
            logging.getLogger("ortrain").info(message.decode(errors="replace"))

    def should_stop(self) -> bool:
        return self._stops


def _with_counts(metrics: Metrics) -> Metrics:
    return {name: int(value) if name in _COUNTS else value for name, value in metrics.items()}


def _word(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _options(options: Mapping[str, Option]) -> list[tuple[str, str]]:
    words = []
    for name, value in options.items():
        if value is not None:
            parts = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            words += [(name.replace("_", "-"), _word(part)) for part in parts]
    return words


def as_array(values: Any) -> Array:
    if hasattr(values, "detach"):  # A PyTorch tensor, which may be on a GPU or part of a graph.
        values = values.detach().float().cpu().numpy()
    return np.asarray(values, dtype=np.float32, order="C")


def _data(data: object) -> str | Array:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else as_array(data)


def _is_whole(data: object) -> bool:
    """Whether this is a path or one array, and not an iterable of batches."""
    return isinstance(data, str | os.PathLike) or hasattr(data, "__array__") or not isinstance(data, Iterable)


def _passes(batches: Batches) -> Iterator[_Pair | None]:
    while True:
        for batch in batches:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise _core.Error(f"each batch must be a pair (images, targets), and not a {type(batch).__name__}.")
            yield as_array(batch[0]), as_array(batch[1])
        yield None


def _source(images: Any, targets: Data | None) -> _Pair | Callable[[], _Pair | None]:
    if targets is not None:
        return _data(images), _data(targets)
    if _is_whole(images):
        raise _core.Error("the targets are missing. Give images and targets, or an iterable of pairs of them.")
    return _passes(images).__next__


class Model:
    """An ONNX model on its devices.

    Arrays are in the model's own layout, samples first, and are never rescaled. Long calls release the GIL and honour
    Ctrl-C. Wrong input raises `ortrain.Error`; warnings go to `warnings`, and notes to the logger "ortrain".
    """

    def __init__(self, path: Path, **options: Option) -> None:
        """Takes the options that concern the model and the devices, such as devices, memory, freeze and seed."""
        self._model = _core.Model(os.fspath(path), _options(options), _Listener())
        self._lock = threading.RLock()

    def fit(
        self,
        images: Data | Batches,
        targets: Data | None = None,
        *,
        validation: tuple[Data, Data] | Batches | None = None,
        callbacks: Sequence[Callback] = (),
        verbose: bool = True,
        **options: Option,
    ) -> list[Metrics]:
        """Trains as `ortrain train` does, and gives each epoch's metrics. Nothing is written unless `out` is given.

        The data are two paths, two arrays, or an iterable of (images, targets) that is gone through once an epoch.
        """
        checked = None
        if isinstance(validation, tuple) and len(validation) == 2 and _is_whole(validation[0]):
            checked = _source(*validation)
        elif validation is not None:
            checked = _source(validation, None)
        listener = _Listener([_Progress(), *callbacks] if verbose else callbacks)
        with self._lock:
            history = self._model.fit(_source(images, targets), checked, _options(options), listener)
        return [_with_counts(epoch) for epoch in history]

    def evaluate(self, images: Data | Batches, targets: Data | None = None, **options: Option) -> Metrics:
        """Gives samples, loss, and iou, dice, soft_iou and accuracy or else psnr."""
        with self._lock:
            return _with_counts(self._model.evaluate(_source(images, targets), _options(options), _Listener()))

    def predict(self, images: Data | Iterable[ArrayLike], **options: Option) -> Array:
        """The first output for images of one size; with write="probabilities", its probabilities."""
        if isinstance(images, Iterable) and not _is_whole(images):
            batches = (batch[0] if isinstance(batch, tuple | list) else batch for batch in images)
            return np.concatenate([self.predict(_data(batch), **options) for batch in batches])
        with self._lock:
            return self._model.predict(_data(images), _options(options), _Listener())

    def predict_to(self, images: Path, out: Path, **options: Option) -> int:
        """Writes files as `ortrain infer` does, whatever their size, and gives the number of samples."""
        with self._lock:
            return self._model.predict_to(os.fspath(images), os.fspath(out), _options(options), _Listener())

    def profile(self, size: Sequence[int] | None = None, **options: Option) -> dict[str, Any]:
        """What `ortrain profile --json` gives. Devices and memory may differ from the model's own."""
        result: dict[str, Any] = json.loads(self._model.profile(_options({"size": size, **options})))
        return result

    def weights(self) -> dict[str, Array]:
        """Copies of the weights and moving statistics, named and shaped as in the ONNX file."""
        with self._lock:
            return self._model.weights()

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Sets those that are given, or none if one does not fit."""
        with self._lock:
            self._model.set_weights({name: as_array(values) for name, values in weights.items()})

    def save(self, path: Path) -> None:
        """Writes the model's own graph with the present weights."""
        with self._lock:
            self._model.save(os.fspath(path))


def load(path: Path, **options: Option) -> Model:
    """Opens an ONNX file, as in load("unet.onnx", devices=["cuda:0", "cuda:1"], memory="11GiB")."""
    return Model(path, **options)


def new_unet(path: Path, **options: Option) -> None:
    """Writes a freshly initialised U-Net, as `ortrain new unet` does."""
    _core.new_unet(os.fspath(path), _options(options))
