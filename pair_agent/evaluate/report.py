"""`pair eval`: whether a model works on these logs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pair_agent.evaluate.config import EvalConfig
from pair_agent.evaluate.diagnoses import Diagnosis, diagnose
from pair_agent.evaluate.examples import Examples, choose_examples
from pair_agent.evaluate.figures import Figures, measure
from pair_agent.evaluate.held_out import HeldOut, read_for
from pair_agent.evaluate.output import check_free, write_page
from pair_agent.evaluate.ranking import ratings_of
from pair_agent.evaluate.sample import Sample
from pair_agent.evaluate.scoring import Scored
from pair_agent.evaluate.verdict import CAVEAT, Counts, has_signal, verdict
from pair_agent.logs.corpus import Logs
from pair_agent.progress import say
from pair_agent.rerank.reranker import Reranker
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.ratings import read_ratings

_TRAINED_ON_DIALOGUES = 200
"""How many are scored, to see overfitting."""


@dataclass(frozen=True)
class Report:
    outcome_signal: bool
    verdict: str
    findings: list[str]
    dialogues: Counts
    figures: Figures
    diagnoses: dict[str, Diagnosis]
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
        check_free(Path(output), "report", config.overwrite)
    sheets, reranker = read_ratings(config.ratings), Reranker.load(model, config.device)
    logs = read_for(reranker.folder, sources, config)
    held = HeldOut.of(logs, reranker.folder, config)
    figures, diagnoses, examples = Figures(), {}, None
    if held.new.any():
        sample = Sample.draw(logs, held.new, reranker, config)
        scored = Scored.of(reranker, sample, sample.chosen, config.seed)
        figures = measure(scored, scored.with_shuffled_prefixes(reranker), ratings_of(sample, sheets))
        if sheets and sheets.keys().isdisjoint(sample.keys[scored.actions].tolist()):
            say("No rated turn is among the held-out dialogues. `pair review --pick random` picks such turns.")
        old = np.flatnonzero(held.trained_on[sample.origins])[:_TRAINED_ON_DIALOGUES]
        diagnoses = diagnose(scored, Scored.of(reranker, sample, old, config.seed) if len(old) > 1 else None, figures)
        examples = choose_examples(scored)
    new, *left_out = (int(mask.sum()) for mask in (held.new, held.trained_on, held.related, held.unrecorded))
    counts = Counts(len(logs), new, min(new, config.max_dialogues), *left_out)
    report = Report(has_signal(figures), *verdict(figures, logs.from_triples), counts, figures, diagnoses, examples)
    if output:
        write_page(Path(output), "report", report, config, examples=examples, model=Path(model).name)
    return report


def short_report(model: str | Path, logs: Logs, config: TrainConfig) -> str:
    """The verdict on a model's own test split, with which `pair train` ends."""
    settings = EvalConfig(cache_dir=config.cache_dir, seed=config.seed, ratings=config.ratings, device=config.device)
    return evaluate(model, logs, config=settings).describe()
