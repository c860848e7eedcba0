"""How every peer is timed and reports."""

import json
import statistics
import time
from collections.abc import Callable


def median_seconds(step: Callable[[], object], steps: int) -> float:
    """After one step to warm up, as `ortrain profile --run` does."""
    step()
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def report(step: Callable[[], object], steps: int) -> None:
    print(json.dumps({"step_seconds": median_seconds(step, steps)}))
