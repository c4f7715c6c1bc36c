"""How true are the probabilities of four classic classifiers, before and after pvlight's scalers?

pip install scikit-learn
python examples/compare_classifiers.py
"""

import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegressionCV
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC
from tabulate import tabulate
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from pvlight import (
    BinaryECE,
    BinaryMCE,
    IsotonicScaler,
    LogitHistogram,
    PlattScaler,
    TemperatureScaler,
    plot_reliability,
)

BINS, TRAINING_SAMPLES, HELD_OUT_SAMPLES = 10, 100, 10_000
SCALERS = {"temperature": TemperatureScaler, "platt": PlattScaler, "isotonic": IsotonicScaler}


def study() -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each classifier's probabilities for the test samples, and their labels."""
    x, y = make_classification(100_000, 20, n_informative=2, n_redundant=2, random_state=42)
    train, test = (x[:TRAINING_SAMPLES], y[:TRAINING_SAMPLES]), x[TRAINING_SAMPLES:]
    logistic = LogisticRegressionCV(Cs=np.logspace(-6, 6, 101), cv=10, scoring="neg_log_loss", max_iter=1000)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        logistic.fit(*train)
    margin = LinearSVC(C=1).fit(*train).decision_function
    low, high = margin(train[0]).min(), margin(train[0]).max()
    return {
        "Logistic regression": logistic.predict_proba(test)[:, 1],
        "Naive Bayes": GaussianNB().fit(*train).predict_proba(test)[:, 1],
        "Linear SVC": ((margin(test) - low) / (high - low)).clip(0, 1),
        "Random forest": RandomForestClassifier(random_state=42).fit(*train).predict_proba(test)[:, 1],
    }, y[TRAINING_SAMPLES:]


def scores(logits: Tensor, labels: Tensor) -> list[float]:
    errors = [kind(BINS, from_logits=True)(logits, labels) for kind in (BinaryECE, BinaryMCE)]
    nll = binary_cross_entropy_with_logits(logits, labels.double())
    return [float(one) for one in (*errors, nll, (logits.sigmoid() - labels).square().mean())]


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    models, y = study()
    plot_reliability({name: (p, y) for name, p in models.items()}, BINS).savefig(folder / "raw.png")

    # The scalers are fitted to the first test samples. All that follows is scored on the others.
    held_out, labels = torch.from_numpy(y).tensor_split([HELD_OUT_SAMPLES])
    rows, charts = [], {method: {} for method in SCALERS}
    for name, p in models.items():
        # Probabilities of exactly 0 and 1 give infinite logits, which every scaler takes as ±16.
        to_fit, logits = torch.from_numpy(p).logit().tensor_split([HELD_OUT_SAMPLES])
        histogram = LogitHistogram()
        histogram.update(to_fit, held_out)
        rows.append([name, "raw", *scores(TemperatureScaler(1.0)(logits), labels)])
        for method, kind in SCALERS.items():
            calibrated = kind().fit(histogram)(logits)
            rows.append(["", method, *scores(calibrated, labels)])
            charts[method][name] = (calibrated.sigmoid(), labels)
    for method, chart in charts.items():
        plot_reliability(chart, BINS).savefig(folder / f"{method}.png")
    print(tabulate(rows, ["model", "method", "ECE", "MCE", "NLL", "Brier"], floatfmt=".4f"))
    print(f"The charts are in {folder}")


if __name__ == "__main__":
    main(Path("outputs/compare_classifiers"))
