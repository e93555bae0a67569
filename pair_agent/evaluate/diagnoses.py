"""Ways in which a model goes wrong: the near misses that it fails to catch, and faults with their remedies."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from pair_agent.evaluate.failures import Example
from pair_agent.evaluate.metrics import MARGIN, Figures, beyond_prefix, selection
from pair_agent.evaluate.sample import Sample
from pair_agent.evaluate.scoring import ScoredTurns
from pair_agent.evaluate.stats import Estimate, mean, spearman, successes
from pair_agent.progress import progress
from pair_agent.rerank.reranker import Request, Reranker
from pair_agent.reward.call_model import RISKS
from pair_agent.reward.model import PairModel
from pair_agent.reward.near_misses import KINDS, sample_near_misses
from pair_agent.reward.text import Floats

_LEAST_SPREAD = 0.02
_BIAS = 0.3
_SELECTION_GAP = 0.15
_NEAR_MISSES_OF_A_KIND, _FEWEST_NEAR_MISSES = 40, 10
_NEAR_MISS_DIALOGUES = 300


@dataclass(frozen=True)
class Diagnosis:
    title: str
    found: bool | None
    """This is None if these logs cannot show it."""
    evidence: str
    remedy: str


@dataclass(frozen=True)
class NearMissResult:
    """A near miss is a logged reply with one planted flaw. This says how the model does on one kind."""

    title: str
    pairs: int
    caught: Estimate
    """The sound reply scores higher this often. A tie counts half."""
    _worst: Example | None = None
    """Its action is the sound reply, and the flawed one that beat it by most comes after."""


def check_near_misses(reranker: Reranker, sample: Sample, seed: int) -> dict[str, NearMissResult]:
    """Plant flaws in held-out dialogues. Those that failed are left out if possible, as their replies may be flawed."""
    indices = sample.chosen[successes(sample.logs.outcomes)[sample.chosen] != 0]
    indices = (indices if len(indices) >= _FEWEST_NEAR_MISSES else sample.chosen)[:_NEAR_MISS_DIALOGUES]
    dialogues = [sample.logs[index] for index in indices.tolist()]
    near_misses = sample_near_misses(dialogues, _NEAR_MISSES_OF_A_KIND, seed, for_test=True)
    results = {}
    with progress("Scoring near misses", len(KINDS)) as advance:
        for kind, title in KINDS.items():
            pairs = [each for each in near_misses if each.kind == kind]
            if len(pairs) >= _FEWEST_NEAR_MISSES:
                rows = reranker.details_many([Request(each.prefix, [each.good, each.bad]) for each in pairs])
                margins = np.array([good.score - bad.score for good, bad in rows])
                clusters = sample.logs.clusters[indices[[each.dialogue for each in pairs]]]
                caught = mean((np.sign(margins) + 1) / 2, clusters)
                worst = pairs[margins.argmin()]
                shown = Example(dialogues[worst.dialogue].id, worst.prefix[-2:], worst.good, worst.bad)
                results[kind] = NearMissResult(title, len(pairs), caught, shown if margins.min() < 0 else None)
            advance()
    return results


def diagnose(scored: ScoredTurns, seen: ScoredTurns | None, figures: Figures, model: PairModel) -> dict[str, Diagnosis]:
    """Run every check. `seen` are dialogues that the model trained on."""
    counts = Counter(reply.text for reply in scored.sample.replies)
    frequencies = np.array([counts[reply.text] for reply in scored.sample.replies], float)
    return {
        "collapsed_scores": _collapsed(scored),
        "no_advantage": _no_advantage(scored, model),
        "overfitting": _overfitting(seen, figures),
        "length_bias": _bias(
            scored,
            scored.sample.log_lengths,
            "It judges replies by their length",
            "length",
            "Rate long and short replies with `pair review` and train with --ratings. Until then, hold the "
            "candidates to one length.",
        ),
        "template_bias": _bias(
            scored,
            frequencies,
            "It judges replies by how common they are",
            "frequency in the logs",
            "Remove scripted messages from the logs, or rate some with `pair review` and train with --ratings.",
        ),
        "closing_leak": _closing_leak(scored, figures),
        "miscalibration": _miscalibration(figures),
    }


def _collapsed(scored: ScoredTurns) -> Diagnosis:
    title, remedy = "All replies score alike", "Check with `pair inspect` that the replies' text is read."
    spread = float(np.median(scored.pair.score.std(1)))
    evidence = (
        f"Ten different replies to one conversation typically score {spread:.2g} apart, and under {_LEAST_SPREAD} is "
        "too little to choose by."
    )
    return Diagnosis(title, spread < _LEAST_SPREAD, evidence, remedy)


def _no_advantage(scored: ScoredTurns, model: PairModel) -> Diagnosis:
    title = "Nothing learned from outcomes"
    remedy = "Train on more conversations whose outcomes differ, or add ratings with `pair label` or `pair review`."
    if not scored.sample.has_outcomes:
        return Diagnosis(title, None, "These conversations have no outcomes that differ.", remedy)
    if np.ptp(scored.pair.advantage) or (model.calls and model.calls.trust[RISKS.index("harm")]):
        return Diagnosis(title, False, "The model expects some replies to lead to better outcomes than others.", remedy)
    return Diagnosis(title, True, "It prefers replies like the logged agent's, whether or not those helped.", remedy)


def _overfitting(seen: ScoredTurns | None, figures: Figures) -> Diagnosis:
    title = "It has memorised its training logs"
    remedy = "Train on more conversations. The other figures here are from new ones, so they still hold."
    if seen is None or not figures.selection:
        return Diagnosis(title, None, "It takes logs with both conversations that it trained on and new ones.", remedy)
    old, new = selection(seen.pair.score, seen.sample.clusters[seen.actions]), figures.selection["pair"]
    found = old.low > new.high and old.value > new.value + _SELECTION_GAP
    evidence = f"It picks out the logged reply {old.value:.0%} of the time in those, and {new.value:.0%} in new ones."
    if figures.beyond_prefix:
        old, new = beyond_prefix(seen, seen.pair.predictor[:, 0], seen.is_open), figures.beyond_prefix["pair"]
        found |= old.value > max(new.high, 2 * new.value) and old.low > max(new.value, MARGIN)
        there, here = Estimate(old.value).text(".2f"), Estimate(new.value).text(".2f")
        evidence += f" Its link with outcomes, from 0 for none to 1 for perfect, is {there} and {here}."
    return Diagnosis(title, found, evidence, remedy)


def _bias(scored: ScoredTurns, trait: Floats, title: str, name: str, remedy: str) -> Diagnosis:
    """Check whether the scores of logged replies follow a trait further than outcomes give cause to."""
    sample = scored.sample
    rows = ~sample.closing[scored.actions]
    actions = scored.actions[rows]
    follows = spearman(scored.pair.score[rows, 0], trait[actions], sample.clusters[actions])
    if not follows.has_interval:
        return Diagnosis(title, None, f"The replies are too few, or do not differ in {name}.", remedy)
    evidence = f"From 0 for not at all to 1 for perfectly, scores follow a reply's {name} at {follows.value:+.2f}."
    earned = 0.0
    if sample.has_outcomes:
        earned = np.nan_to_num(beyond_prefix(scored, rankdata(trait[scored.actions]), scored.is_open).value)
        evidence += f" Outcomes follow it at {earned:+.2f}."
    found = follows.low > _BIAS + max(earned, 0) or follows.high < -_BIAS + min(earned, 0)
    return Diagnosis(title, bool(found), evidence, remedy)


def _closing_leak(scored: ScoredTurns, figures: Figures) -> Diagnosis:
    title, sample = "Farewells give the outcome away", scored.sample
    remedy = (
        "The decision leaves these turns out. If they only report the outcome, as a scripted farewell does, remove "
        "them from the logs and train again, or the model may learn to say them early."
    )
    rows = (np.isfinite(sample.targets) & sample.closing)[scored.actions]
    leak = Estimate()
    if sample.has_outcomes:
        leak = beyond_prefix(scored, sample.blind_advantages_among(sample.closing)[scored.actions], rows)
    if not leak.has_interval:
        return Diagnosis(title, None, "There are too few closing turns with outcomes that differ.", remedy)
    elsewhere = Estimate(figures.beyond_prefix.get("prefix_blind", Estimate()).value)
    evidence = (
        f"From 0 for not at all to 1 for perfectly, the words of the agent's last turns tell the outcome at "
        f"{leak.value:.2f}, and those of its other turns at {elsewhere.text('.2f')}."
    )
    return Diagnosis(title, bool(leak.low > np.fmax(MARGIN, elsewhere.value)), evidence, remedy)


def _miscalibration(figures: Figures) -> Diagnosis:
    title = "It misjudges how much replies matter"
    remedy = "Choices are not harmed, but --min-advantage is. Train on recent logs, in the units of these outcomes."
    slope = figures.errors["pair"].calibration_slope if figures.errors else Estimate()
    if not slope.has_interval:
        return Diagnosis(title, None, "It takes a model that learned from outcomes, and enough of them.", remedy)
    evidence = f"Outcomes move {slope.value:.2f} times as far as the model expects, where 1 is right."
    return Diagnosis(title, slope.high < 0.5 or slope.low > 2, evidence, remedy)
