"""Random layers made of Dropout, which is the one draw that ortrain makes and that other runtimes pass by.

The formulas serve the tensors of either framework. In inference every Dropout gives ones, and every draw is its mean.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

# Gives a new Dropout of ones, at a rate.
Drop = Callable[[float], Any]

_COINS = 8  # Each costs a pass over the tensor.
_SELU_LIMIT = -1.7580993408473766


def _coins(drop: Drop, weights: Sequence[float]) -> Any:
    return functools.reduce(operator.add, ((drop(0.5) - 1.0) * weight for weight in weights))


def uniform(drop: Drop, low: float, high: float) -> Any:
    """The middles of 256 equal steps."""
    return _coins(drop, [(high - low) / 2 ** (coin + 2) for coin in range(_COINS)]) + (low + high) / 2


def normal(drop: Drop, deviation: float) -> Any:
    """Of exactly that deviation about 0. Unequal weights spread its 256 values out."""
    weights = [1.1**coin for coin in range(_COINS)]
    return _coins(drop, [weight * deviation / math.hypot(*weights) for weight in weights])


def alpha_dropout(drop: Drop, x: Any, rate: float) -> Any:
    scale = ((1 - rate) * (1 + rate * _SELU_LIMIT**2)) ** -0.5
    offset = -scale * _SELU_LIMIT * rate
    change = drop(rate) - 1.0
    dropped, kept = (abs(change) - change) * 0.5, (abs(change) + change) * ((1 - rate) / rate / 2)
    return x * (kept * (scale - 1) - dropped + 1.0) + (kept * offset + dropped * (scale * _SELU_LIMIT + offset))
