"""From the report's figures to a decision in everyday words: test, shadow, or do not ship."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from scipy.special import ndtri

from pair_agent.evaluate.diagnoses import Diagnosis, NearMissResult
from pair_agent.evaluate.metrics import LEVEL, MARGIN, Figures
from pair_agent.evaluate.stats import FEWEST_CLUSTERS, Estimate

Recommendation = Literal["test", "shadow", "do-not-ship"]

HEADLINES: dict[Recommendation, str] = {
    "test": "Go ahead with an A/B test: let PAIR choose the replies for some users, and compare.",
    "shadow": "Run it in shadow only: let PAIR watch real traffic, but change no reply yet.",
    "do-not-ship": "Do not ship this model.",
}
RIVALS = {
    "shuffled_prefixes": "PAIR reading the wrong conversation",
    "prefix_blind": "a model that reads only the reply",
    "reply_length": "the reply's length alone",
}
_HOPELESS, _WEAK_KIND, _SOUND = 0.6, 0.7, 0.75
"""These are shares of near misses caught: over all kinds, of one kind, and over all kinds again. Chance is 0.5."""
_SELECTION_LEAD = 0.05
_WEAKEST_SIGNAL, _USUAL_SIGNAL = 0.05, 0.1
"""More logs are reckoned for a correlation of at least the first, or for the second if none can be measured yet."""
_MOSTLY = 0.75
_Z_LEVEL, _Z_POWER = ndtri((1 + LEVEL) / 2), ndtri(0.8)


@dataclass(frozen=True)
class Evidence:
    figures: Figures
    near_misses: Mapping[str, NearMissResult]
    diagnoses: Mapping[str, Diagnosis]
    dialogues: int
    """So many were scored."""
    from_triples: bool = False

    @property
    def near_misses_caught(self) -> float:
        """This is the mean over the kinds, or NaN if there are none."""
        shares = [each.caught.value for each in self.near_misses.values()]
        return sum(shares) / len(shares) if shares else math.nan


@dataclass(frozen=True)
class Decision:
    recommendation: Recommendation
    reason: str
    problems: list[str]
    next_step: str
    more_logs: int | None = None
    """About so many new dialogues with outcomes would settle whether PAIR's choices help. None if that is not open."""

    def describe(self) -> str:
        lines = [f"Recommendation: {self.recommendation}. {HEADLINES[self.recommendation]}", f"Why: {self.reason}"]
        lines += [f"Problem: {problem}" for problem in self.problems]
        if self.more_logs:
            lines.append(f"More logs: {self.describe_more_logs()}")
        return "\n".join([*lines, f"Next step: {self.next_step}"])

    def describe_more_logs(self) -> str:
        return f"Roughly {self.more_logs:,} more conversations with outcomes would show whether PAIR's choices help."


def decide(evidence: Evidence, model: str) -> Decision:
    """Recommend a test only if better-scored replies go with better results, and nothing speaks against it."""
    figures = evidence.figures
    if not figures.turns:
        reason = "Nothing could be checked, as the model has already seen all of these conversations."
        return Decision("do-not-ship", reason, [], "Run `pair eval` on newer logs.")
    problems = _problems(evidence)
    gain, gain_text = _gain(evidence)
    more_logs = None if gain else _more_logs(evidence)

    if fault := _fatal_fault(evidence, gain):
        step = "Check with `pair inspect` that the roles and turns are read rightly, then train on more conversations."
        return Decision("do-not-ship", fault, problems, step, more_logs)

    serve = f"pair serve {shlex.quote(model)} --upstream URL"
    misled = [each.title.lower() for each in evidence.near_misses.values() if each.caught.high < 0.5]
    if gain and not misled and not evidence.near_misses_caught < _SOUND:
        reason = gain_text
        if evidence.near_misses:
            reason += f" It also catches {evidence.near_misses_caught:.0%} of replies with one planted flaw."
        step = f"Run `{serve} --holdout 0.5 --record served.db`, post each outcome, and then run `pair ab served.db`."
        return Decision("test", reason, problems, step)

    if gain:
        flaw = (
            f"prefers some kinds of flawed reply ({'; '.join(misled)})" if misled else "misses too many planted flaws"
        )
        gain_text += f" But it {flaw}, and choosing among samples would bring those out."
    step = f"Run `{serve} --shadow --record served.db`, and read what it would change with `pair audit served.db`."
    if not figures.beyond_prefix and not evidence.from_triples:
        step = "Get outcomes: `pair label LOGS --judge URL --llm NAME -o labels.jsonl`, then train with its --ratings."
    return Decision("shadow", gain_text, problems, step, more_logs)


def _fatal_fault(evidence: Evidence, gain: bool) -> str | None:
    figures = evidence.figures
    if figures.beyond_prefix and figures.beyond_prefix["pair"].high < -MARGIN:
        return "The replies that PAIR prefers were followed by worse outcomes, so its choices may do harm."
    if "collapsed_scores" in evidence.diagnoses and evidence.diagnoses["collapsed_scores"].found:
        return "PAIR gives nearly the same score to every reply, so its choices would be arbitrary."
    if evidence.near_misses_caught < _HOPELESS:
        return (
            f"Given a logged reply and a copy with one planted flaw, PAIR picks the sound one only "
            f"{evidence.near_misses_caught:.0%} of the time, and a coin would manage 50%."
        )
    if gain:  # then poor selection only means that the logged agent often says the wrong thing
        return None
    if not figures.selection:
        return "Only one conversation is new to the model, which is too few to check anything."
    own, (rival, best) = figures.selection["pair"], _best_rival(figures.selection)
    if own.value < best + _SELECTION_LEAD or own.low <= best:
        return (
            f"PAIR picks out the reply that belongs to a conversation {own.value:.0%} of the time, which is not "
            f"clearly better than {rival} ({best:.0%}). Nor does anything show that its choices improve outcomes."
        )
    return None


def _gain(evidence: Evidence) -> tuple[bool, str]:
    """Say whether the replies that PAIR prefers did better, by more than a simple rule can tell, and in what words."""
    figures = evidence.figures
    if figures.has_signal:
        found = "In conversations that it never saw, the replies that PAIR prefers were followed by better outcomes"
        rival, best = _best_rival(figures.beyond_prefix)
        if figures.beyond_prefix["pair"].value > best:
            return True, f"{found}, and no simple rule tells them apart as well."
        return False, f"{found}. But {rival} tells them apart just as well, so PAIR may add nothing."
    pairwise = {name: row.pairwise_within_prefix for name, row in figures.agreement.items()}
    if pairwise and pairwise["pair"].low > 0.5 and pairwise["pair"].value > _best_rival(pairwise)[1]:
        share = pairwise["pair"].value
        return True, f"Of two rated replies to one conversation, PAIR prefers the better {share:.0%} of the time."

    lead = "PAIR can tell which reply belongs to a conversation, but that alone is no reason to ship it."
    if evidence.from_triples:
        return False, f"{lead} Triples hold no outcomes, so nothing shows that its choices help."
    if not figures.beyond_prefix:
        return False, f"{lead} The conversations have no outcomes that differ, so nothing shows that its choices help."
    if math.isnan(figures.beyond_prefix["pair"].low):
        return False, f"{lead} There is too little data that it never saw to tell whether its choices help."
    return False, f"{lead} The replies that it prefers were not followed by clearly better outcomes."


def _best_rival(by_scorer: Mapping[str, Estimate]) -> tuple[str, float]:
    known = {RIVALS[name]: by_scorer[name].value for name in RIVALS if not math.isnan(by_scorer[name].value)}
    return max(known.items(), key=lambda item: item[1], default=("a simple rule", -math.inf))


def _problems(evidence: Evidence) -> list[str]:
    problems = []
    for each in sorted(evidence.near_misses.values(), key=lambda each: each.caught.value):
        if each.caught.value < _WEAK_KIND:
            problems.append(
                f"It catches this planted flaw only {each.caught.value:.0%} of the time: {each.title.lower()}."
            )
    signals = evidence.figures.beyond_prefix
    if evidence.figures.has_signal and signals["prefix_blind"].value > _MOSTLY * signals["pair"].value:
        problems.append(
            "The replies' words alone explain most of the link with outcomes. Check that they cause outcomes, and do "
            "not just report them or show which agent was answering."
        )
    return problems + [f"{each.title}. {each.evidence}" for each in evidence.diagnoses.values() if each.found]


def _more_logs(evidence: Evidence) -> int | None:
    """Return how many more dialogues would find the link with outcomes 80% of the time, if that is still open."""
    figures = evidence.figures
    if figures.has_signal or evidence.from_triples:
        return None
    signal = figures.beyond_prefix.get("pair", Estimate(math.nan))
    if math.isnan(signal.low):
        turns = ((_Z_LEVEL + _Z_POWER) / (_USUAL_SIGNAL - MARGIN)) ** 2
        needed = turns * evidence.dialogues / (figures.open_turns or figures.turns)
        if figures.open_clusters:
            needed = max(needed, evidence.dialogues * 2 * FEWEST_CLUSTERS / figures.open_clusters)
    else:
        standard_error = (signal.high - signal.low) / (2 * _Z_LEVEL)
        effect = max(signal.value, _WEAKEST_SIGNAL) - MARGIN
        needed = evidence.dialogues * ((_Z_LEVEL + _Z_POWER) * standard_error / effect) ** 2
    more = needed - (evidence.dialogues if figures.beyond_prefix else 0)
    if more <= 0 or signal.high < _WEAKEST_SIGNAL:
        return None
    step = 10 ** max(int(math.log10(more)) - 1, 1)  # two digits are more than it can promise
    return math.ceil(more / step) * step
