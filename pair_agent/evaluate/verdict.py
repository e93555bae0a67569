"""The report's conclusions, in plain words."""

import math
from dataclasses import dataclass

from pair_agent.evaluate.figures import TITLES, Figures
from pair_agent.evaluate.intervals import FEWEST_CLUSTERS
from pair_agent.evaluate.outcomes import LEVEL, MARGIN

CAVEAT = "Logs show association. Only an A/B test shows that reranking gains anything: see `pair ab`."
_MOSTLY = 0.75


@dataclass(frozen=True)
class Counts:
    """Of dialogues."""

    read: int
    held_out: int
    scored: int
    trained_on: int
    related: int
    unrecorded: int

    def describe(self) -> str:
        text = f"Of {self.read:,} dialogues, {self.held_out:,} are new to the model"
        text += f", and a sample of {self.scored:,} was scored." if self.scored < self.held_out else "."
        reasons = {
            "that it was trained or validated on": self.trained_on,
            "that share a group or an id with those (--keep-seen-groups counts them)": self.related,
            "outside the test split, as it has no record of what it saw (see --all-new)": self.unrecorded,
        }
        left_out = [f"{count:,} {reason}" for reason, count in reasons.items() if count]
        return f"{text} Left out: {'; '.join(left_out)}." if left_out else text


def has_signal(figures: Figures) -> bool:
    return bool(figures.beyond_prefix) and figures.beyond_prefix["pair"].low > MARGIN


def verdict(figures: Figures, from_triples: bool) -> tuple[str, list[str]]:
    """A headline, and the findings behind it."""
    if not figures.turns:
        return "Nothing could be checked: no dialogue is new to the model.", ["Evaluate it on newer logs."]
    headline, reason = _outcomes(figures, from_triples)
    findings = [reason]
    if figures.selection:
        findings.append(
            f"The logged reply scores highest among ten {figures.selection['pair'].text('.0%')} of the time. With "
            f"shuffled prefixes it is {figures.selection['shuffled_prefixes'].value:.0%}, and chance is 10%."
        )
    if figures.agreement and figures.rivalled_prefixes:
        pairwise = {name: row.pairwise_within_prefix for name, row in figures.agreement.items()}
        own, best = pairwise.pop("pair"), max(pairwise, key=lambda name: pairwise[name].value)
        findings.append(
            f"Of two rated replies to one prefix, the better scores higher {own.text('.0%')} of the time. Chance is "
            f"50%, and the best baseline reaches {pairwise[best].value:.0%} ({TITLES[best]})."
        )
    elif figures.agreement:
        findings.append(
            f"Scores and ratings have a rank correlation of {figures.agreement['pair'].spearman.text('.2f')}."
        )
    return headline, findings


def _outcomes(figures: Figures, from_triples: bool) -> tuple[str, str]:
    if from_triples:
        return (
            "No outcome signal can be shown: triples hold no outcomes.",
            "Their advantages are taken as ratings. If they were built from logs, evaluate on those logs.",
        )
    if not figures.beyond_prefix:
        return (
            "No outcome signal can be shown: the held-out dialogues have no outcomes that differ.",
            "It takes successes and failures, in dialogues that have more than a closing turn.",
        )
    signal = figures.beyond_prefix["pair"]
    basis = f"{figures.open_turns:,} turns of {figures.open_clusters:,} independent dialogues or groups"
    if figures.open_clusters < FEWEST_CLUSTERS or math.isnan(signal.low):
        return (
            "No outcome signal yet: there is too little held-out data to tell.",
            f"There are {basis}. A test takes at least {FEWEST_CLUSTERS}, with replies that differ, and a weak signal "
            "takes hundreds. Evaluate on newer logs, or train with a larger --test-share.",
        )
    evidence = (
        f"Beyond the prefix, and without closing turns, PAIR's correlation with outcomes is {signal.value:.3f} "
        f"({LEVEL:.0%} interval {signal.low:.3f} to {signal.high:.3f}), on {basis}."
    )
    if not has_signal(figures):
        return (
            "No outcome signal yet: replies do not predict held-out outcomes beyond what the prefix does.",
            f"{evidence} Do not count on better outcomes from reranking. More logs, or `pair review`, may help.",
        )
    baselines = {name: other.value for name, other in figures.beyond_prefix.items() if name != "pair"}
    if matched := [TITLES[name] for name, value in baselines.items() if value >= signal.value]:
        evidence += f" These baselines do as well: {'; '.join(matched)}."
    if baselines["prefix_blind"] > _MOSTLY * signal.value:
        evidence += (
            f" The replies' words alone reach {baselines['prefix_blind']:.3f}. Check that they cause outcomes, and do "
            "not just report results that the logs leave out, or show which agent was answering."
        )
    return "Outcome signal found: replies predict held-out outcomes beyond what the prefix does.", evidence
