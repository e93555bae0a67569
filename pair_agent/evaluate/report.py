"""`pair eval`: whether a model works on these logs."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pair_agent.evaluate.config import EvalConfig
from pair_agent.evaluate.diagnoses import Diagnosis, diagnose
from pair_agent.evaluate.examples import Examples, choose_examples
from pair_agent.evaluate.held_out import HeldOut, load_logs_for
from pair_agent.evaluate.metrics import LEVEL, TITLES, Figures, measure, ratings_of
from pair_agent.evaluate.sample import Sample
from pair_agent.evaluate.scoring import score_turns
from pair_agent.evaluate.stats import FEWEST_CLUSTERS
from pair_agent.logs.corpus import Logs
from pair_agent.progress import say
from pair_agent.rerank.reranker import Reranker
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.ratings import ModelRating, judges_of, read_ratings, with_judged_outcomes
from pair_agent.runs import FolderKind, OutputFolder

_TRAINED_ON_DIALOGUES = 200
"""How many are scored, to see overfitting."""
REPORT = FolderKind("a report", "report.json", ("report.html", "report.settings.yaml"), shares_folder=True)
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
    if not figures.has_signal:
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


@dataclass(frozen=True)
class ModelLabels:
    """This counts the scored dialogues' outcomes and turn ratings that a language model gave."""

    judges: list[str]
    outcomes: int
    ratings: int

    def describe(self) -> str:
        return (
            f"{self.outcomes:,} of the outcomes and {self.ratings:,} of the ratings here are the opinion of the "
            f"language model {', '.join(self.judges)}, and not what really happened."
        )


@dataclass(frozen=True)
class Report:
    outcome_signal: bool
    verdict: str
    findings: list[str]
    dialogues: Counts
    figures: Figures
    diagnoses: dict[str, Diagnosis]
    model_labels: ModelLabels | None
    _examples: Examples | None
    """They quote the logs, so they are on the page and not in the JSON."""

    def describe(self) -> str:
        found = [f"{each.title}. {each.evidence}" for each in self.diagnoses.values() if each.found]
        lines = (f"- {line}" for line in (*self.findings, *found, self.dialogues.describe()))
        return "\n".join([self.verdict, *lines, CAVEAT])


def evaluate(
    model: str | Path, sources: Any, output: str | Path | None = None, config: EvalConfig | None = None
) -> Report:
    """Judge a model on anything that `load_logs` reads. The folder `output` gets report.html and report.json."""
    config = config or EvalConfig()
    if output:
        OutputFolder(output, REPORT).check_free(config.overwrite)
    sheets, reranker = read_ratings(config.ratings), Reranker.load(model, config.device)
    logs = with_judged_outcomes(load_logs_for(reranker.folder, sources, config), config.ratings)
    held = HeldOut.of(logs, reranker.folder, config)
    figures, diagnoses, examples, labels = Figures(), {}, None, None
    if held.new.any():
        sample = Sample.draw(logs, held.new, reranker, config)
        scored = score_turns(reranker, sample, sample.chosen, config.seed)
        figures = measure(scored, scored.with_shuffled_prefixes(reranker), ratings_of(sample, sheets))
        if sheets and sheets.keys().isdisjoint(sample.keys[scored.actions].tolist()):
            say("No rated turn is among the held-out dialogues. `pair review --pick random` picks such turns.")
        old = np.flatnonzero(held.trained_on[sample.log_indices])[:_TRAINED_ON_DIALOGUES]
        diagnoses = diagnose(scored, score_turns(reranker, sample, old, config.seed) if len(old) > 1 else None, figures)
        examples = choose_examples(scored)
        if judges := judges_of(config.ratings):
            judged = sum(
                sample.logs[d].outcome is None and not math.isnan(sample.logs.outcomes[d]) for d in sample.chosen
            )
            rated = sum(isinstance(sheets.get(key), ModelRating) for key in sample.keys[scored.actions].tolist())
            labels = ModelLabels(judges, judged, rated)
    new, *left_out = (int(mask.sum()) for mask in (held.new, held.trained_on, held.related, held.unrecorded))
    counts = Counts(len(logs), new, min(new, config.max_dialogues), *left_out)
    report = Report(
        figures.has_signal, *verdict(figures, logs.from_triples), counts, figures, diagnoses, labels, examples
    )
    if output:
        from pair_agent.evaluate.pages import write_page  # matplotlib takes a second that `pair train` need not spend

        write_page(OutputFolder(output, REPORT), report, config, examples=examples, model=Path(model).name)
    return report


def short_report(model: str | Path, logs: Logs, config: TrainConfig) -> str:
    """The verdict on a model's own test split, with which `pair train` ends."""
    settings = EvalConfig(cache_dir=config.cache_dir, seed=config.seed, ratings=config.ratings, device=config.device)
    return evaluate(model, logs, config=settings).describe()
