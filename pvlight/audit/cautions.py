"""Warnings about the conditions under which an audit's figures cannot be trusted."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from pvlight.audit.figures import AuditFigures
from pvlight.calibration.record import CalibrationRecord
from pvlight.capacity.totals import FAR_PV_SHARE
from pvlight.data.tiles import Tile, typical_gsd
from pvlight.reports.array_findings import COVERAGE_GROUPS

# A house's array is some 300 pixels at 30 cm and 3,000 at 10 cm, and their errors are correlated.
_FEW_PV_PIXELS, _FEW_BIN_PIXELS = 10_000, 1_000
# A resolution that differs from the calibration's by more than this factor counts as unlike it.
_FAR_GSD = 1.25
_LOW_COVERAGE = 0.8
_NEGLIGIBLE_BRIER = 0.005


def shared_groups(tiles: Sequence[Tile], others: Collection[str], used_for: str) -> Iterator[str]:
    """Yield a warning if some of the tiles' groups are also among ``others``."""
    own = {tile.group for tile in tiles}
    if shared := sorted(own & set(others)):
        names = ", ".join(shared[:5]) + (", …" if len(shared) > 5 else "")
        yield (
            f"{len(shared):,} of these {len(own):,} groups ({names}) were also used for {used_for}, so the "
            "figures are too optimistic. Keep each group in one split."
        )


def thin_evidence(figures: AuditFigures) -> Iterator[str]:
    """Yield a warning for each figure that is based on too few pixels."""
    if figures.positive_pixels < _FEW_PV_PIXELS:
        yield (
            f"There are only {figures.positive_pixels:,} PV pixels, too few for stable figures. "
            f"Label enough tiles for at least {_FEW_PV_PIXELS:,}."
        )
    scores = figures.scores[figures.method]
    worst = max(scores.bins, key=lambda one: one.gap)
    if worst.pixels < _FEW_BIN_PIXELS and scores.mce > 0.001:
        yield (
            f"The MCE of {scores.mce:.1%} comes from a bin of only {worst.pixels:,} pixels, from "
            f"{worst.lower:.2f} to {worst.upper:.2f}. Use the foreground ECE instead."
        )


def narrow_interval(coverage: float | None, groups: int) -> Iterator[str]:
    """Yield a warning if the capacity's interval covers the labelled capacity too rarely."""
    if coverage is not None and coverage < _LOW_COVERAGE and groups >= COVERAGE_GROUPS:
        yield (
            f"The capacity's 90% interval covers the labels in only {coverage:.0%} of sets of ten groups, so "
            "it is too narrow for such tiles. Look at the worst groups, and calibrate on more like them."
        )


def poor_existence(arrays: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning if the existence probabilities do worse than one probability for all arrays."""
    brier, constant = (arrays["out_of_fold"] or arrays)["brier"], arrays["brier_base_rate"]
    # Where nearly all arrays are real, a constant is nearly perfect, and the difference means nothing.
    if brier is not None and brier > constant + _NEGLIGIBLE_BRIER:
        yield (
            f"The existence probabilities have a Brier score of {brier:.3f}, which is worse than a constant "
            f"guess ({constant:.3f}). Do not filter or rank arrays by them. Calibrate on more such tiles."
        )


def unlike_the_record(tiles: Sequence[Tile], record: CalibrationRecord) -> Iterator[str]:
    """Yield a warning if the tiles' share of PV or resolution is far from that of the calibration data."""
    share = sum(tile.positive_pixels for tile in tiles) / sum(tile.pixels for tile in tiles)
    fitted_share = record.positive_pixels / record.pixels
    if not 1 / FAR_PV_SHARE <= share / fitted_share <= FAR_PV_SHARE:
        yield (
            f"The PV share here is {share:.2%}, but it was {fitted_share:.2%} in the calibration data. The "
            "probabilities hold only for a similar share. Calibrate on tiles like these."
        )
    if (gsd := typical_gsd(tiles)) and record.gsd and not 1 / _FAR_GSD <= gsd / record.gsd <= _FAR_GSD:
        yield (
            f"The GSD here is {gsd:g} m, but it was {record.gsd:g} m in the calibration data. Resampled "
            "imagery differs in sharpness, so the calibration may not hold. Calibrate on tiles like these."
        )
