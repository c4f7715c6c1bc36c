"""What the callback adds to training, and the audit to its pass.

    python -m benchmarks.overhead train DATA OUT experiment=california_cpu
    python -m benchmarks.overhead calibrate DATA CHECKPOINT OUT --method auto
    python -m benchmarks.overhead torchgeo DATA OUT --precision bf16-mixed

The first two take the arguments of `pvlight`, and the last those of examples/torchgeo_land_cover.py. The
parts are timed inside one run, since two runs differ by more than they cost.
"""

import runpy
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning.pytorch import Trainer

from pvlight import Audit, CalibrationCallback
from pvlight.audit import audit as auditing
from pvlight.audit import predictions as predicting
from pvlight.callback.batches import LogitSource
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


def training(run: Callable[[], object]) -> None:
    for name, hook in list(vars(CalibrationCallback).items()):
        if name.startswith("on_") or name == "state_dict":
            setattr(CalibrationCallback, name, timed(hook))
    LogitSource._keep, fit = timed(LogitSource._keep), timed(Trainer.fit)

    def fit_and_report(*args: Any, **kwargs: Any) -> None:
        fit(*args, **kwargs)
        rest = seconds.pop("fit") - (added := seconds.total())
        print(f"The callback adds {added:.2f} s to {rest:.1f} s: {added / rest:.2%}")
        print(", ".join(f"{name} {value:.2f} s" for name, value in seconds.most_common(3)))

    Trainer.fit = fit_and_report
    run()


def torchgeo_example() -> None:
    del sys.argv[1]
    runpy.run_module("examples.torchgeo_land_cover", run_name="__main__")


def audit() -> None:
    for owner, name in ((predicting._Pass, "_predict"), (auditing, "calibrate_on"), (Audit, "write")):
        setattr(owner, name, timed(getattr(owner, name)))
    main()
    statistics = seconds["calibrate_on"] - seconds["_predict"]
    print(f"To {seconds['_predict']:.1f} s of prediction, counting and statistics add {statistics:.2f} s,")
    print(f"and the charts and the report {seconds['write']:.2f} s.")


if __name__ == "__main__":
    if sys.argv[1] == "calibrate":
        audit()
    else:
        training({"train": main, "torchgeo": torchgeo_example}[sys.argv[1]])
