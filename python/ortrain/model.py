"""A model on its devices. Options are those of the command line, with _ for -."""

import json
import logging
import os
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from . import _core, _losses
from ._data import Array, Batches, Data, Path, as_array, images_of, is_whole, native, paths, source
from ._messages import in_keywords
from ._turns import Turns

Option: TypeAlias = Path | float | Sequence[Path | float] | None
Metrics: TypeAlias = dict[str, float]

_COUNTS = ("epoch", "step", "steps", "samples", "host_bytes")


class Callback:
    """Watches `Model.fit`. A method that returns True stops the run, which saves first.

    In either method the model has the weights of that moment. So with `on_step`, steps no longer overlap.
    """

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

    def __init__(self, turns: Turns, callbacks: Sequence[Callback] = ()) -> None:
        self._turns = turns
        self._callbacks = callbacks
        self.watches_steps = any(getattr(one.on_step, "__func__", None) is not Callback.on_step for one in callbacks)
        self._stops = False

    def on_step(self, metrics: Metrics) -> None:
        for callback in self._callbacks:
            self._stops |= bool(callback.on_step(_with_counts(metrics)))

    def on_epoch(self, metrics: Metrics) -> None:
        for callback in self._callbacks:
            self._stops |= bool(callback.on_epoch(_with_counts(metrics)))

    def on_message(self, message: bytes, is_warning: bool) -> None:
        if is_warning:
            warnings.warn(in_keywords(message), stacklevel=3)
        else:
            logging.getLogger("ortrain").info(in_keywords(message))

    def should_stop(self) -> bool:
        return self._stops or self._turns.are_over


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


class Model:
    """An ONNX model on its devices.

    Arrays are in the model's own layout, samples first. Where the model has a preparation, such as a mean, `prepared`
    says whether they have had it. Long calls release the GIL and honour Ctrl-C. Wrong input raises `ortrain.Error`;
    warnings go to `warnings`, and notes to the logger "ortrain".
    """

    def __init__(self, path: Path, **options: Option) -> None:
        """Takes the options that concern the model and the devices, such as devices, memory, freeze and seed."""
        self._turns = Turns()
        weakref.finalize(self, self._turns.end)
        with self._turns:
            self._model = _core.Model(os.fspath(path), _options(options), _Listener(self._turns))

    def _scored(
        self, images: Any, targets: Data | None, options: dict[str, Any]
    ) -> tuple[object, list[tuple[str, str]]]:
        """The data and the options of a call that has a loss. Weights that are no path go with the data."""
        if hasattr(options.get("loss"), "forward"):
            options["loss"] = _losses.file_of(options["loss"], self.inspect()["outputs"][0])
        weights = (
            None if isinstance(options.get("weight_maps"), str | os.PathLike) else options.pop("weight_maps", None)
        )
        return source(images, targets, weights), _options(options)

    def fit(
        self,
        images: Data | Batches,
        targets: Data | None = None,
        *,
        validation: tuple[Data, Data] | Batches | None = None,
        callbacks: Sequence[Callback] = (),
        verbose: bool = True,
        **options: Any,
    ) -> list[Metrics]:
        """Trains as `ortrain train` does, and gives each epoch's metrics. Nothing is written unless `out` is given.

        The data are paths, lists of paths, arrays, or an iterable of batches: (images, targets), or dicts.
        `loss` may also be a PyTorch module of (output, target[, weight]).
        """
        checked = None
        if isinstance(validation, tuple) and len(validation) == 2 and is_whole(validation[0]):
            checked = source(*validation)
        elif validation is not None:
            checked = source(validation, None)
        listener = _Listener(self._turns, [_Progress(), *callbacks] if verbose else callbacks)
        with self._turns:
            data, words = self._scored(images, targets, options)
            history = self._model.fit(data, checked, words, listener)
        return [_with_counts(epoch) for epoch in history]

    def evaluate(self, images: Data | Batches, targets: Data | None = None, **options: Any) -> Metrics:
        """Gives samples, loss, and iou, dice, soft_iou and accuracy or else psnr."""
        with self._turns:
            return _with_counts(self._model.evaluate(*self._scored(images, targets, options), _Listener(self._turns)))

    def predict(self, images: Data | Iterable[ArrayLike], **options: Option) -> Array:
        """The first output for images of one size; with `write`, its "probabilities" or "masks"."""
        if isinstance(images, Iterable) and not is_whole(images):
            return np.concatenate([self.predict(images_of(batch), **options) for batch in images])
        with self._turns:
            return self._model.predict(native(images), _options(options), _Listener(self._turns))

    def predict_to(self, images: Path | Sequence[Path], out: Path, **options: Option) -> int:
        """Writes files as `ortrain infer` does, whatever their size, and gives the number of samples."""
        with self._turns:
            return self._model.predict_to(paths(images), os.fspath(out), _options(options), _Listener(self._turns))

    def optimize(self, start: Path, out: Path, **options: Option) -> Metrics:
        """Descends on the input as `ortrain optimize` does, and gives steps and loss."""
        with self._turns:
            listener = _Listener(self._turns)
            return _with_counts(self._model.optimize(os.fspath(start), os.fspath(out), _options(options), listener))

    def inspect(self, size: Sequence[int] | None = None, **options: Option) -> dict[str, Any]:
        """What `ortrain inspect --json` gives for the model's file."""
        with self._turns:
            result: dict[str, Any] = json.loads(self._model.inspect(_options({"size": size, **options})))
        return result

    def profile(self, size: Sequence[int] | None = None, **options: Option) -> dict[str, Any]:
        """What `ortrain profile --json` gives. Devices and memory may differ from the model's own."""
        with self._turns:
            result: dict[str, Any] = json.loads(self._model.profile(_options({"size": size, **options})))
        return result

    def weights(self) -> dict[str, Array]:
        """Copies of the weights and moving statistics, named and shaped as in the ONNX file."""
        with self._turns:
            return self._model.weights()

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Sets those that are given, or none if one does not fit."""
        with self._turns:
            self._model.set_weights({name: as_array(values) for name, values in weights.items()})

    def save(self, path: Path) -> None:
        """Writes the model's own graph with the present weights."""
        with self._turns:
            self._model.save(os.fspath(path))


def load(path: Path, **options: Option) -> Model:
    """Opens an ONNX file, as in load("unet.onnx", devices=["cuda:0", "cuda:1"], memory="11GiB")."""
    return Model(path, **options)


def new_unet(path: Path, **options: Option) -> None:
    """Writes a freshly initialised U-Net, as `ortrain new unet` does."""
    _core.new_unet(os.fspath(path), _options(options))
