"""What the exporters of both frameworks share."""

import importlib
import re
import warnings
from collections.abc import Mapping
from typing import Any

# The oldest with which the round trips have been run.
LEAST_VERSIONS = {"onnx": (1, 16), "torch": (2, 4), "keras": (3, 6)}


class ExportError(ValueError):
    """The model, or an installed package, is at fault."""


def require(*packages: str) -> None:
    for package in packages:
        least = ".".join(map(str, LEAST_VERSIONS[package]))
        advice = f'Install it with: pip install "{package}>={least}"'
        try:
            version = str(importlib.import_module(package).__version__)
        except ImportError as error:
            raise ExportError(f"exporting needs {package}, which cannot be imported: {error}. {advice}") from error
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < LEAST_VERSIONS[package]:
            raise ExportError(f"exporting needs {package} {least} or later, and this is {version}. {advice}")


def tag(graph: Any, tensor: Any, trains: bool) -> None:
    """Says whether an initializer trains, in the words of PyTorch's dynamo exporter, which ortrain reads."""
    info = graph.value_info.add(name=tensor.name)
    info.type.tensor_type.elem_type = tensor.data_type
    info.type.tensor_type.shape.SetInParent()
    for size in tensor.dims:
        info.type.tensor_type.shape.dim.add(dim_value=size)
    kind = "PARAMETER" if trains else "BUFFER"
    info.metadata_props.add(key="pkg.torch.export.graph_signature.InputSpec.kind", value=kind)


def flatten(tensors: Any) -> list[Any]:
    """In the order in which they were written, also in a dict."""
    if isinstance(tensors, Mapping):
        tensors = list(tensors.values())
    if isinstance(tensors, tuple | list):
        return [tensor for part in tensors for tensor in flatten(part)]
    return [] if tensors is None else [tensors]


def describe_lost_training(layers: list[str]) -> str:
    more = f" and {len(layers) - 3} more" if len(layers) > 3 else ""
    return f"what {', '.join(layers[:3])}{more} would do only in training cannot be exported"


def warn_of_lost_training(layers: list[str]) -> None:
    if layers:
        advice = "and is left out. --augment and --dropout may stand in for it."
        warnings.warn(f"{describe_lost_training(layers)}, {advice}", stacklevel=2)
