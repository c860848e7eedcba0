"""A PyTorch module as a loss."""

import copy
import hashlib
import inspect
import io
import os
import pathlib
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any

from ._core import Error

_NAMES = ("output", "target", "weight")
_TRACED_SIDE = 32


def _traced(module: Any, port: Mapping[str, Any]) -> bytes:
    import torch

    required = [one for one in inspect.signature(module.forward).parameters.values() if one.default is one.empty]
    takes_weight = len(required) == 3 or "weight" in inspect.signature(module.forward).parameters
    names = _NAMES[: 3 if takes_weight else 2]
    rank = len(port["shape"])
    channel_axis = 1 if port["layout"].startswith("NC") else rank - 1
    free = [axis for axis in range(rank) if axis != channel_axis]
    shape = [2 if axis == 0 else _TRACED_SIDE if axis in free else side for axis, side in enumerate(port["shape"])]
    one_channel = [1 if axis == channel_axis else side for axis, side in enumerate(shape)]
    examples = (torch.zeros(shape), torch.zeros(shape), torch.ones(one_channel))[: len(names)]
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            copy.deepcopy(module).cpu().float().eval(),
            examples,
            file,
            dynamo=False,
            opset_version=17,
            input_names=list(names),
            dynamic_axes={name: {axis: f"axis_{axis}" for axis in free} for name in names},
        )
    return file.getvalue()


def file_of(module: Any, port: Mapping[str, Any]) -> pathlib.Path:
    """The same loss is always the same file in the user's cache, so a run that names it can be resumed and repeated."""
    try:
        content = _traced(module, port)
    except (RuntimeError, TypeError, ValueError) as error:
        raise Error(f"the loss cannot be exported as a function of (output, target[, weight]): {error}") from error
    cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache") / "ortrain" / "losses"
    cache.mkdir(parents=True, exist_ok=True)
    path = cache / f"{hashlib.sha256(content).hexdigest()[:32]}.onnx"
    with tempfile.NamedTemporaryFile(dir=cache, delete=False) as draft:
        draft.write(content)
    os.replace(draft.name, path)
    return path
