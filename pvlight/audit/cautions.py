"""What a reader must know before trusting an audit's figures."""

from collections.abc import Collection, Iterator, Sequence

from pvlight.audit.figures import AuditFigures
from pvlight.capacity.totals import COVERAGE_GROUPS, FAR_PV_SHARE
from pvlight.calibration.record import CalibrationRecord
from pvlight.data.tiles import Tile, typical_gsd

# A house's array is some 300 pixels at 30 cm and 3,000 at 10 cm, and its pixels err together.
_FEW_PV_PIXELS, _FEW_BIN_PIXELS = 10_000, 1_000
# The ratio, either way, from which imagery is no longer like that of the calibration.
_FAR_GSD = 1.25
_LOW_COVERAGE = 0.8


def shared_groups(tiles: Sequence[Tile], others: Collection[str], used_for: str) -> Iterator[str]:
    own = {tile.group for tile in tiles}
    if shared := sorted(own & set(others)):
        names = ", ".join(shared[:5]) + (", …" if len(shared) > 5 else "")
        yield (
            f"{len(shared):,} of these {len(own):,} groups ({names}) were also used for {used_for}, so the "
            "figures flatter the model. Keep each group in one split."
        )


def thin_evidence(figures: AuditFigures) -> Iterator[str]:
    if figures.positive_pixels < _FEW_PV_PIXELS:
        yield (
            f"There are only {figures.positive_pixels:,} PV pixels, too few for steady figures. "
            f"Label enough tiles for at least {_FEW_PV_PIXELS:,}."
        )
    scores = figures.scores[figures.method]
    worst = max(scores.bins, key=lambda one: one.gap)
    if worst.pixels < _FEW_BIN_PIXELS and scores.mce > 0.001:
        yield (
            f"The MCE of {scores.mce:.1%} rests on a bin of only {worst.pixels:,} pixels, from "
            f"{worst.lower:.2f} to {worst.upper:.2f}. Go by the foreground ECE."
        )


def narrow_interval(coverage: float | None, groups: int) -> Iterator[str]:
    if coverage is not None and coverage < _LOW_COVERAGE and groups >= COVERAGE_GROUPS:
        yield (
            f"The capacity's 90% interval holds in only {coverage:.0%} of sets of ten groups, so it is too "
            "narrow for tiles like these. Look at the worst groups, and calibrate on more like them."
        )


def unlike_the_record(tiles: Sequence[Tile], record: CalibrationRecord) -> Iterator[str]:
    share = sum(tile.positive_pixels for tile in tiles) / sum(tile.pixels for tile in tiles)
    fitted_share = record.positive_pixels / record.pixels
    if not 1 / FAR_PV_SHARE <= share / fitted_share <= FAR_PV_SHARE:
        yield (
            f"The PV share here is {share:.2%}, and {fitted_share:.2%} in the data of the calibration, whose "
            "probabilities hold only for a like share. Calibrate on tiles like these."
        )
    if (gsd := typical_gsd(tiles)) and record.gsd and not 1 / _FAR_GSD <= gsd / record.gsd <= _FAR_GSD:
        yield (
            f"The GSD here is {gsd:g} m, and {record.gsd:g} m in the calibration. Resampled imagery differs "
            "in sharpness, so the calibration may not hold. Calibrate on tiles like these."
        )
