"""A result as one self-contained HTML page. Its plots are data URLs, and none has text from the logs."""

import io
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any
from urllib.parse import quote

import jinja2
import matplotlib
import numpy as np
import orjson
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pair_agent.config import Config
from pair_agent.evaluate.examples import Examples, Story
from pair_agent.evaluate.metrics import TITLES, CalibrationBin
from pair_agent.evaluate.stats import Estimate
from pair_agent.runs import OutputFolder

_BLUE, _GREY, _ORANGE = "#1f66ad", "#8a9099", "#c8571b"
FORMAT_VERSION = 1


def write_page(output: OutputFolder, result: Any, config: Config, **context: Any) -> None:
    """Write the page, with its figures as JSON and its settings beside it.

    `result` is a dataclass, whose fields are the JSON's keys unless they begin with an underscore.
    """
    name = output.kind.marker.removesuffix(".json")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    plots = {plot.__name__: plot for plot in (scorers, calibration, scores, values, curves)}
    html = templates.get_template(f"{name}.html").render(
        result=result, plots=SimpleNamespace(**plots), titles=TITLES, **context
    )
    fields = {key: value for key, value in vars(result).items() if not key.startswith("_")}
    options = orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    with output.locked(), output.publish() as draft:
        (draft / f"{name}.html").write_text(html, encoding="utf-8", errors="replace")
        (draft / f"{name}.json").write_bytes(orjson.dumps({"format_version": FORMAT_VERSION} | fields, option=options))
        config.save(draft / f"{name}.settings.yaml")


def scorers(estimates: Mapping[str, Estimate], label: str, chance: float) -> str:
    figure, axes = _canvas()
    for place, (name, each) in enumerate(estimates.items()):
        colour = _BLUE if name == "pair" else _GREY
        axes.plot([each.low, each.high], [place, place], each.value, place, "o", color=colour, linewidth=2)
    axes.axvline(chance, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(estimates)), [TITLES[name] for name in estimates])
    axes.set(xlabel=label, ylim=(len(estimates) - 0.5, -0.5))
    return _data_url(figure)


def calibration(bins: Sequence[CalibrationBin]) -> str:
    figure, axes = _canvas()
    predicted = [each.predicted for each in bins]
    axes.plot(predicted, predicted, color="black", linewidth=0.8, linestyle=":", label="Calibrated")
    _band(axes, predicted, [each.observed for each in bins], "PAIR", _BLUE)
    axes.set(xlabel="Predicted advantage", ylabel="Outcome less V(prefix)")
    axes.legend(frameon=False)
    return _data_url(figure)


def scores(examples: Examples) -> str:
    figure, axes = _canvas()
    edges = np.histogram_bin_edges(np.quantile(examples.other_scores, [0.02, 1]), 40).tolist()
    axes.hist(examples.other_scores, edges, density=True, color=_GREY, alpha=0.6, label="From other dialogues")
    axes.hist(examples.logged_scores, edges, density=True, color=_BLUE, histtype="step", label="Logged reply")
    axes.set(xlabel="Score", yticks=[])
    axes.legend(frameon=False)
    return _data_url(figure)


def values(story: Story) -> str:
    figure, axes = _canvas(3.6)
    turns = np.arange(1, len(story.values) + 1)
    axes.plot(turns, story.values, marker="o", color=_BLUE)
    axes.plot([turns[-1], turns[-1] + 1], np.array([story.values[-1], story.outcome]), ":s", color=_GREY, markevery=[1])
    if story.lost_at:
        axes.axvspan(story.lost_at, story.lost_at + 1, color=_ORANGE, alpha=0.2, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Before agent turn; then the outcome", ylabel="V(prefix)")
    return _data_url(figure)


def curves(by_chooser: Mapping[str, Mapping[int, Estimate]]) -> str:
    figure, axes = _canvas(6.5, 3.4)
    for (name, curve), colour in zip(by_chooser.items(), (_BLUE, _GREY, _ORANGE), strict=False):
        _band(axes, list(curve), list(curve.values()), name, colour)
    axes.set_xscale("log")
    axes.set_xticks(list(curve), list(map(str, curve)))
    axes.minorticks_off()
    axes.set(xlabel="Candidates, N", ylabel="True success")
    axes.legend(frameon=False)
    return _data_url(figure)


def _band(axes: Axes, x: Sequence[float], estimates: Sequence[Estimate], label: str, colour: str) -> None:
    axes.plot(x, [each.value for each in estimates], marker="o", color=colour, label=label)
    axes.fill_between(x, [e.low for e in estimates], [e.high for e in estimates], color=colour, alpha=0.2, linewidth=0)


def _canvas(width: float = 5, height: float = 2.6) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=6)
    return figure, axes


def _data_url(figure: Figure) -> str:
    with io.StringIO() as file, matplotlib.rc_context({"svg.hashsalt": "pair"}):
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return "data:image/svg+xml," + quote(" ".join(file.getvalue().split()), safe=" =.,")
