"""The pages' plots, each as the address of an image that holds the image. None has text from the logs."""

import io
from collections.abc import Mapping, Sequence
from urllib.parse import quote

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pair_agent.evaluate.examples import Examples, Story
from pair_agent.evaluate.figures import TITLES
from pair_agent.evaluate.intervals import Estimate
from pair_agent.evaluate.outcomes import Bin

_BLUE, _GREY, _ORANGE = "#1f66ad", "#8a9099", "#c8571b"


def scorers(estimates: Mapping[str, Estimate], label: str, chance: float) -> str:
    figure, axes = _canvas()
    for place, (name, each) in enumerate(estimates.items()):
        colour = _BLUE if name == "pair" else _GREY
        axes.plot([each.low, each.high], [place, place], each.value, place, "o", color=colour, linewidth=2)
    axes.axvline(chance, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(estimates)), [TITLES[name] for name in estimates])
    axes.set(xlabel=label, ylim=(len(estimates) - 0.5, -0.5))
    return _address(figure)


def calibration(bins: Sequence[Bin]) -> str:
    figure, axes = _canvas()
    predicted = [each.predicted for each in bins]
    axes.plot(predicted, predicted, color="black", linewidth=0.8, linestyle=":", label="Calibrated")
    _band(axes, predicted, [each.observed for each in bins], "PAIR", _BLUE)
    axes.set(xlabel="Predicted advantage", ylabel="Outcome less V(prefix)")
    axes.legend(frameon=False)
    return _address(figure)


def scores(examples: Examples) -> str:
    figure, axes = _canvas()
    edges = np.histogram_bin_edges(np.quantile(examples.other_scores, [0.02, 1]), 40).tolist()
    axes.hist(examples.other_scores, edges, density=True, color=_GREY, alpha=0.6, label="From other dialogues")
    axes.hist(examples.logged_scores, edges, density=True, color=_BLUE, histtype="step", label="Logged reply")
    axes.set(xlabel="Score", yticks=[])
    axes.legend(frameon=False)
    return _address(figure)


def values(story: Story) -> str:
    figure, axes = _canvas(3.6)
    turns = np.arange(1, len(story.values) + 1)
    axes.plot(turns, story.values, marker="o", color=_BLUE)
    axes.plot([turns[-1], turns[-1] + 1], np.array([story.values[-1], story.outcome]), ":s", color=_GREY, markevery=[1])
    if story.lost_at:
        axes.axvspan(story.lost_at, story.lost_at + 1, color=_ORANGE, alpha=0.2, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Before agent turn; then the outcome", ylabel="V(prefix)")
    return _address(figure)


def curves(by_chooser: Mapping[str, Mapping[int, Estimate]]) -> str:
    figure, axes = _canvas(6.5, 3.4)
    for (name, curve), colour in zip(by_chooser.items(), (_BLUE, _GREY, _ORANGE), strict=False):
        _band(axes, list(curve), list(curve.values()), name, colour)
    axes.set_xscale("log")
    axes.set_xticks(list(curve), list(map(str, curve)))
    axes.minorticks_off()
    axes.set(xlabel="Candidates, N", ylabel="True success")
    axes.legend(frameon=False)
    return _address(figure)


def _band(axes: Axes, x: Sequence[float], estimates: Sequence[Estimate], label: str, colour: str) -> None:
    axes.plot(x, [each.value for each in estimates], marker="o", color=colour, label=label)
    axes.fill_between(x, [e.low for e in estimates], [e.high for e in estimates], color=colour, alpha=0.2, linewidth=0)


def _canvas(width: float = 5, height: float = 2.6) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=6)
    return figure, axes


def _address(figure: Figure) -> str:
    with io.StringIO() as file, matplotlib.rc_context({"svg.hashsalt": "pair"}):
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return "data:image/svg+xml," + quote(" ".join(file.getvalue().split()), safe=" =.,")
