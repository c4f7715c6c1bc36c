"""The callback's share of a training run. It takes the arguments of `pvlight train`:

    python -m benchmarks.callback_cost DATA OUT experiment=california_cpu

Its hooks are timed inside one run, since two runs differ by more than the callback costs.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning.pytorch import Trainer

from pvlight import CalibrationCallback
from pvlight.cli import main

seconds: Counter[str] = Counter()


def timed(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return method(*args, **kwargs)
        finally:
            seconds[method.__name__] += time.perf_counter() - start

    return run


if __name__ == "__main__":
    for name, hook in list(vars(CalibrationCallback).items()):
        if name.startswith("on_") or name == "state_dict":
            setattr(CalibrationCallback, name, timed(hook))
    Trainer.fit = timed(Trainer.fit)
    main(["train", *sys.argv[1:]])
    whole = seconds.pop("fit")
    for name, spent in seconds.most_common():
        print(f"{name:26} {spent:7.2f} s")
    print(f"The callback adds {seconds.total():.2f} s to {whole - seconds.total():.1f} s: ", end="")
    print(f"{seconds.total() / (whole - seconds.total()):.2%}")
