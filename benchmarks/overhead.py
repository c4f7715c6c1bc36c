"""What the callback adds to training, and the audit to its pass. It takes the arguments of `pvlight`:

    python -m benchmarks.overhead train DATA OUT experiment=california_cpu
    python -m benchmarks.overhead calibrate DATA CHECKPOINT OUT --method auto

The parts are timed inside one run, since two runs differ by more than they cost.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning.pytorch import Trainer

from pvlight import Audit, CalibrationCallback
from pvlight.audit import auditing, predicting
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


def train() -> None:
    for name, hook in list(vars(CalibrationCallback).items()):
        if name.startswith("on_") or name == "state_dict":
            setattr(CalibrationCallback, name, timed(hook))
    Trainer.fit = timed(Trainer.fit)
    main()
    rest = seconds.pop("fit") - seconds.total()
    print(f"The callback adds {seconds.total():.2f} s to {rest:.1f} s: {seconds.total() / rest:.2%}")


def audit() -> None:
    for module, name in ((predicting, "_predict"), (auditing, "calibrate_on"), (Audit, "write")):
        setattr(module, name, timed(getattr(module, name)))
    main()
    statistics = seconds["calibrate_on"] - seconds["_predict"]
    print(f"To {seconds['_predict']:.1f} s of prediction, counting and statistics add {statistics:.2f} s,")
    print(f"and the charts and the report {seconds['write']:.2f} s.")


if __name__ == "__main__":
    {"train": train, "calibrate": audit}[sys.argv[1]]()
