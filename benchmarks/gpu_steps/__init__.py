"""The steps of gpu_acceptance.py. Each module's `run(work, output)` yields its results one by one.

A result that can be right or wrong has the key `passed`, and one with a speed target has the key `reached`.
"""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).absolute().parents[2]
IS_SIMULATED = "SIMULATED_GPU" in os.environ

Result = dict[str, Any]


def at_least(figure: float, target: float) -> Result:
    """Compare a figure with its target. The simulated GPU's timings mean nothing, so they are not judged."""
    return {"at_least": target} | ({} if IS_SIMULATED else {"reached": bool(figure >= target)})


def at_most(figure: float, target: float) -> Result:
    return {"at_most": target} | ({} if IS_SIMULATED else {"reached": bool(figure <= target)})


def time_in_turns(contenders: Mapping[str, Callable[[], object]], turns: int = 15) -> dict[str, float]:
    """Return each contender's median seconds, after one warm-up call. Each must wait for its own GPU work."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(2 if IS_SIMULATED else turns + 1):
        for name, contender in contenders.items():
            started = time.perf_counter()
            contender()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
