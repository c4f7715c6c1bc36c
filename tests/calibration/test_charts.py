import numpy as np
import pytest
import torch
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegressionCV

from examples import compare_classifiers
from pvlight import plot_reliability
from tests.helpers import drawn, histogram_of


def test_the_studys_curves_equal_scikit_learns_and_every_scaler_lowers_the_worst_ece(
    tmp_path, capsys, monkeypatch
):
    def with_a_coarse_search(**options):
        return LogisticRegressionCV(**options | {"Cs": 3})

    monkeypatch.setattr(compare_classifiers, "LogisticRegressionCV", with_a_coarse_search)
    models, labels = compare_classifiers.study()
    assert {0, 1} <= set(models["Linear SVC"])
    figure = plot_reliability({name: (p, labels) for name, p in models.items()}, n_bins=10)
    for p, curve, counts in zip(models.values(), figure.axes[0].lines[1:], figure.axes[1:], strict=True):
        shares, means = calibration_curve(labels, p, n_bins=10)
        assert curve.get_xydata() == pytest.approx(np.c_[means, shares], abs=1e-6)
        assert sum(bar.get_height() for bar in counts.patches) == 99_900

    monkeypatch.setattr(compare_classifiers, "study", lambda: (models, labels))
    compare_classifiers.main(tmp_path)
    figures = np.array([line.split()[-4:] for line in capsys.readouterr().out.splitlines()[2:18]], float)
    assert np.isfinite(figures).all()
    raw, *scaled = figures[8:12, 0]  # Of the linear SVC.
    assert max(scaled) < raw
    assert scaled[-1] < 0.02
    assert len(list(tmp_path.glob("*.png"))) == 4


def test_a_histogram_gives_the_curve_of_its_probabilities_and_names_stay_text(tmp_path):
    logits, target = drawn(50_000)
    logits = logits.half().double()
    figure = plot_reliability(
        {"_a $^$": histogram_of(logits, target), "b": (logits.sigmoid(), target.bool())}
    )
    _, one, other = figure.axes[0].lines
    assert one.get_xydata() == pytest.approx(other.get_xydata())
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()][1:] == ["_a $^$", "b"]
    figure.savefig(tmp_path / "chart.png")  # Read as mathematics, the name would fail here.


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (([-1.0, 2.0], [0, 1]), "sigmoid"),
        (([np.nan, 0.5], [0, 1]), "NaN"),
        (([0.1, 0.5], [0, 2]), "labels"),
        ((torch.rand(5, 2), torch.ones(5)), "shape"),
        (np.zeros(5), "pair"),
    ],
)
def test_bad_input_names_the_model(model, message):
    with pytest.raises(ValueError, match=f"'mine'.*{message}"):
        plot_reliability({"mine": model})
