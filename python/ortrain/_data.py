"""Paths, arrays and iterables of batches, as the native code takes them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _core

Path: TypeAlias = str | os.PathLike[str]
Array: TypeAlias = NDArray[np.float32]
Data: TypeAlias = Path | Sequence[Path] | ArrayLike
Batches: TypeAlias = Iterable[Sequence[ArrayLike] | Mapping[str, Any]]
NativeData: TypeAlias = str | list[str] | Array

# As MONAI, torchgeo and most others name them.
_IMAGE_KEYS = ("image", "images", "img", "input")
_TARGET_KEYS = ("label", "mask", "target", "seg", "labels", "masks", "targets")


def as_array(values: Any) -> Array:
    if hasattr(values, "detach"):  # A PyTorch tensor, which may be on a GPU or part of a graph.
        values = values.detach().float().cpu().numpy()
    return np.asarray(values, dtype=np.float32, order="C")


def _is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def _is_paths(data: object) -> bool:
    return isinstance(data, list | tuple) and all(map(_is_path, data))


def is_whole(data: object) -> bool:
    """Whether these are paths or one array, and not an iterable of batches."""
    return _is_path(data) or _is_paths(data) or hasattr(data, "__array__") or not isinstance(data, Iterable)


def paths(data: Any) -> list[str]:
    return [os.fspath(data)] if _is_path(data) else [os.fspath(path) for path in data]


def native(data: Any) -> NativeData:
    if _is_path(data):
        return paths(data)[0]
    return paths(data) if _is_paths(data) else as_array(data)


def _entry(batch: Mapping[str, Any], keys: Sequence[str]) -> Any:
    found = [key for key in keys if key in batch]
    if len(found) != 1:
        raise _core.Error(
            f"a batch must have exactly one of the keys {', '.join(keys)}, but has {', '.join(map(str, batch))}. "
            "Rename them, or give pairs (images, targets)."
        )
    return batch[found[0]]


def images_of(batch: Any) -> Array:
    if isinstance(batch, Mapping):
        return as_array(_entry(batch, _IMAGE_KEYS))
    return as_array(batch[0] if isinstance(batch, tuple | list) else batch)


def _arrays_of(batch: object) -> tuple[Array, ...]:
    if isinstance(batch, Mapping):
        weights = [as_array(batch["weight"])] if "weight" in batch else []
        return images_of(batch), as_array(_entry(batch, _TARGET_KEYS)), *weights
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise _core.Error(
            f"each batch must be (images, targets[, weights]) or a dict, and not this {type(batch).__name__}."
        )
    return tuple(map(as_array, batch))


class Passes:
    """`next` gives the batches of one pass after another, with None between them."""

    def __init__(self, batches: Any) -> None:
        try:
            self.count = len(batches)
        except TypeError:  # Also from a DataLoader whose data set has no length.
            self.count = 0
        self.next = self._all(batches).__next__

    @staticmethod
    def _all(batches: Batches) -> Iterator[tuple[Array, ...] | None]:
        while True:
            yield from map(_arrays_of, batches)
            yield None


def source(images: Any, targets: Data | None, weights: Data | None = None) -> tuple[NativeData, ...] | Passes:
    if targets is not None:
        return tuple(native(data) for data in (images, targets, weights) if data is not None)
    if is_whole(images):
        raise _core.Error("the targets are missing. Give images and targets, or an iterable of pairs of them.")
    if weights is not None:
        raise _core.Error("an iterable gives its weights as the third item of each batch.")
    return Passes(images)
