"""The reliability diagram."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from pvlight.calibration.scores import Scores

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_STYLES = {"raw": ("#D55E00", "o"), "temperature": ("#0072B2", "s"), "platt": ("#009E73", "^")}


def reliability_diagram(methods: Mapping[str, Scores], title: str) -> Figure:
    """Each method's share of PV against its mean probability per bin, with the pixel counts below."""
    figure = Figure(figsize=(5.6, 7), dpi=110, layout="constrained")
    curves, counts = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    curves.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1, label="true probabilities")
    for position, (name, scores) in enumerate(methods.items()):
        colour, marker = _STYLES[name]
        filled = [one for one in scores.bins if one.pixels]
        curves.plot(
            [one.mean_probability for one in filled],
            [one.pv_share for one in filled],
            color=colour,
            marker=marker,
            markersize=4,
            clip_on=False,
            label=f"{name}: ECE {scores.ece:.2%}, MCE {scores.mce:.1%}",
        )
        width = (filled[0].upper - filled[0].lower) / (len(methods) + 1)
        centres = [one.lower + (position + 1) * width for one in filled]
        counts.bar(centres, [one.pixels for one in filled], width, color=colour, log=True)
    curves.set(xlim=(0, 1), ylim=(0, 1), ylabel="Share of pixels that are PV")
    curves.set_title(title, parse_math=False)
    curves.grid(alpha=0.25)
    figure.legend(loc="outside lower center", frameon=False)
    counts.set(xlabel="Predicted probability", ylabel="Pixels")
    counts.set_ylim(bottom=0.7)
    return figure
