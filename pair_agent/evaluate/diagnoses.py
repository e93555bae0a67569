"""Ways in which a model goes wrong, each with its evidence and its remedy."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from pair_agent.evaluate.metrics import MARGIN, Figures, beyond_prefix, selection
from pair_agent.evaluate.scoring import ScoredTurns
from pair_agent.evaluate.stats import Estimate, spearman
from pair_agent.reward.text import Floats

_LEAST_SPREAD = 0.02
_BIAS = 0.3
_SELECTION_GAP = 0.15


@dataclass(frozen=True)
class Diagnosis:
    title: str
    found: bool | None
    """None if these logs cannot show it."""
    evidence: str
    remedy: str


def diagnose(scored: ScoredTurns, seen: ScoredTurns | None, figures: Figures) -> dict[str, Diagnosis]:
    """`seen` are dialogues that the model trained on."""
    counts = Counter(reply.text for reply in scored.sample.replies)
    frequencies = np.array([counts[reply.text] for reply in scored.sample.replies], float)
    return {
        "collapsed_scores": _collapsed(scored),
        "overfitting": _overfitting(seen, figures),
        "length_bias": _bias(
            scored,
            scored.sample.log_lengths,
            "Bias to length",
            "length",
            "Rate long and short replies with `pair review` and train with --ratings. Until then, hold the "
            "candidates to one length.",
        ),
        "template_bias": _bias(
            scored,
            frequencies,
            "Bias to templates",
            "frequency in the logs",
            "Remove scripted messages from the logs, or rate some with `pair review` and train with --ratings.",
        ),
        "closing_leak": _closing_leak(scored, figures),
        "miscalibration": _miscalibration(figures),
    }


def _collapsed(scored: ScoredTurns) -> Diagnosis:
    spread, flat = float(np.median(scored.pair.score.std(1))), not np.ptp(scored.pair.advantage)
    return Diagnosis(
        "Collapsed scores",
        spread < _LEAST_SPREAD or (flat and scored.sample.has_outcomes),
        f"The scores of ten replies to one prefix have a median standard deviation of {spread:.2g}."
        + " The advantage is 0 for every reply, so replies are ranked by fit alone." * flat,
        "Train on more dialogues whose outcomes differ, or add ratings with `pair review`. If the scores hardly "
        "differ, check with `pair inspect` that the replies are read, and train for more --epochs.",
    )


def _overfitting(seen: ScoredTurns | None, figures: Figures) -> Diagnosis:
    remedy = "Train on more dialogues, for fewer --epochs, or with more --dropout. Believe held-out figures only."
    if seen is None or not figures.selection:
        return Diagnosis("Overfitting", None, "It takes logs with both trained-on and held-out dialogues.", remedy)
    old, new = selection(seen.pair.score, seen.sample.clusters[seen.actions]), figures.selection["pair"]
    found = old.low > new.high and old.value > new.value + _SELECTION_GAP
    evidence = f"Selection is {old.value:.0%} on training dialogues and {new.value:.0%} on held-out ones."
    if figures.beyond_prefix:
        old, new = beyond_prefix(seen, seen.pair.predictor[:, 0], seen.is_open), figures.beyond_prefix["pair"]
        found |= old.value > max(new.high, 2 * new.value) and old.low > max(new.value, MARGIN)
        evidence += f" The correlation with outcomes is {Estimate(old.value).text()} and {Estimate(new.value).text()}."
    return Diagnosis("Overfitting", found, evidence, remedy)


def _bias(scored: ScoredTurns, trait: Floats, title: str, name: str, remedy: str) -> Diagnosis:
    """Whether the scores of logged replies follow a trait further than outcomes give cause to."""
    sample, rows = scored.sample, ~scored.sample.closing[scored.actions]
    follows = spearman(scored.pair.score[rows, 0], trait[scored.actions[rows]], sample.clusters[scored.actions[rows]])
    if np.isnan(follows.low):
        return Diagnosis(title, None, f"The replies are too few, or do not differ in {name}.", remedy)
    evidence = f"Scores and {name} have a rank correlation of {follows.text('+.2f')}."
    earned = 0.0
    if sample.has_outcomes:
        earned = np.nan_to_num(beyond_prefix(scored, rankdata(trait[scored.actions]), scored.is_open).value)
        evidence += f" For outcomes it is {earned:+.2f}."
    found = follows.low > _BIAS + max(earned, 0) or follows.high < -_BIAS + min(earned, 0)
    return Diagnosis(title, bool(found), evidence, remedy)


def _closing_leak(scored: ScoredTurns, figures: Figures) -> Diagnosis:
    title, sample = "Outcomes given away by closing turns", scored.sample
    remedy = (
        "The verdict leaves these turns out. If they only report the outcome, as a scripted farewell does, remove "
        "them from the logs and train again, or the model may learn to say them early."
    )
    rows = (np.isfinite(sample.targets) & sample.closing)[scored.actions]
    leak = (
        beyond_prefix(scored, sample.blind_advantages_among(sample.closing)[scored.actions], rows)
        if sample.has_outcomes
        else Estimate(np.nan)
    )
    if np.isnan(leak.low):
        return Diagnosis(title, None, "There are too few closing turns with outcomes that differ.", remedy)
    elsewhere = figures.beyond_prefix.get("prefix_blind", Estimate(np.nan))
    evidence = f"Their words alone have a correlation of {leak.text()} with outcomes; other turns' {elsewhere.text()}."
    return Diagnosis(title, bool(leak.low > np.fmax(MARGIN, elsewhere.value)), evidence, remedy)


def _miscalibration(figures: Figures) -> Diagnosis:
    title = "Advantages of the wrong size"
    remedy = "Ranking is not harmed, but thresholds are. Train on recent logs, in the units of these outcomes."
    slope = figures.errors["pair"].calibration_slope if figures.errors else Estimate(np.nan)
    if np.isnan(slope.low):
        return Diagnosis(title, None, "It takes a model with an advantage, and enough outcomes.", remedy)
    evidence = f"Outcomes move by {slope.text('.2f')} for each unit of advantage, where 1 is right."
    return Diagnosis(title, slope.high < 0.5 or slope.low > 2, evidence, remedy)
