"""`pair label`: a language model reads each dialogue, and gives its outcome and a rating of each agent turn."""

import asyncio
import codecs
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pair_agent.dialogue import Dialogue, dialogue_key
from pair_agent.errors import PairError
from pair_agent.evaluate.config import LabelConfig
from pair_agent.evaluate.judge import Judge
from pair_agent.evaluate.stats import Estimate, mean, successes
from pair_agent.files import acquire_lock, check_replaceable, is_stream, lines_to, writing
from pair_agent.logs.corpus import Logs
from pair_agent.logs.load import load_logs
from pair_agent.logs.ratings import Label
from pair_agent.progress import progress, say

_FAILURES_IN_A_ROW = 10
"""After so many dialogues in a row without a label, the run stops, as the rest would be paid for in vain."""


@dataclass
class Labelling:
    """This says what a run did. `labelled` and `agreement` include the labels of earlier runs."""

    judge: str
    dialogues: int
    labelled: int = 0
    tokens: int = 0
    unparsable: int = 0
    failed: Counter[str] = field(default_factory=Counter)
    """This counts the requests that got no answer, by cause."""
    stopped_by: Literal["budget", "failures"] | None = None
    compared: int = 0
    agreement: Estimate = field(default_factory=Estimate)
    """This is how often the judge's outcome equals the real one, among the `compared` dialogues that have both."""
    agreement_by_guessing: float = math.nan

    def describe(self) -> str:
        lines = [
            f"{self.labelled:,} of {self.dialogues:,} dialogues have labels by the model {self.judge}. "
            f"This run used {self.tokens:,} tokens."
        ]
        if self.unparsable:
            lines.append(f"Answers that could not be parsed: {self.unparsable:,}. Repeat the command to ask again.")
        lines += [f"Requests that failed: {count:,} ({cause})." for cause, count in self.failed.most_common(3)]
        if self.stopped_by == "budget":
            lines.append("The budget is spent. Repeat the command to go on, or raise --budget.")
        if self.compared:
            lines.append(
                f"The judge agrees with {self.agreement.text('.0%')} of {self.compared:,} real outcomes. "
                f"Always guessing the commoner outcome would agree with {self.agreement_by_guessing:.0%}."
            )
            if self.agreement.value <= self.agreement_by_guessing:
                lines.append("So nothing shows that these labels are right. Try a fuller --rubric or a stronger --llm.")
        elif self.labelled:
            lines.append("There are no real outcomes that differ to check the judge by, so read some of its reasons.")
        return "\n".join(lines)


def label(sources: Any, output: str | Path, config: LabelConfig) -> Labelling:
    """Label anything that `load_logs` reads, adding to the JSON Lines file `output` what it does not hold yet."""
    output = Path(output).expanduser()
    if is_stream(output) or output.is_dir() or output.suffix.lower() not in (".jsonl", ".ndjson"):
        raise PairError(f"Labels are written to a .jsonl file, and {output} is not one.")
    judge = Judge(config)
    check_replaceable(output, "labels of `pair label`", lambda path: bool(_stored_labels(path)), config.overwrite)
    logs = sources if isinstance(sources, Logs) else load_logs(sources, config)
    for note in logs.notes:
        say(note)
    keys = [dialogue_key(dialogue) for dialogue in logs]
    result = Labelling(config.llm, len(logs))

    lock = output.with_name(f".{output.name}.lock")
    with ExitStack() as cleanup, acquire_lock(lock, output):
        cleanup.callback(lock.unlink, missing_ok=True)
        labels = {} if config.overwrite else _earlier_labels(output, judge)
        # The keys are hashes, so this order is a random sample at any budget, and the same on every run.
        ordered = sorted({key: index for index, key in enumerate(keys)}.items())[: config.max_dialogues]
        waiting = [index for key, index in ordered if key not in labels]
        _say_cost([judge.estimate_tokens(logs[index]) for index in waiting], len(labels), config)
        if waiting and not config.dry_run:
            asyncio.run(_label_all(judge, (logs[index] for index in waiting), len(waiting), output, labels, result))

    result.labelled = sum(key in labels for key in keys)
    judged = np.array([labels[key].judged_outcome if key in labels else None for key in keys], float)
    _compare_with_real_outcomes(judged, logs, result)
    if not config.dry_run and waiting and (result.stopped_by == "failures" or not result.labelled):
        raise PairError(f"The judge gives no usable answers. Check --judge and --llm.\n{result.describe()}")
    return result


def _say_cost(estimates: list[tuple[int, int]], earlier: int, config: LabelConfig) -> None:
    read, written = np.array(estimates, int).reshape(-1, 2).T
    before = f"{earlier:,} dialogues have labels already. " if earlier else ""
    say(
        f"{before}Labelling {len(estimates):,} dialogues takes about {read.sum():,} input and {written.sum():,} output "
        "tokens, and more if the judge thinks first."
    )
    affordable = int(np.searchsorted((read + written).cumsum(), config.budget, side="right"))
    if estimates and not affordable:
        raise PairError(f"--budget {config.budget:,} is too small: the first takes about {sum(estimates[0]):,} tokens.")
    if affordable < len(estimates):
        say(f"The --budget of {config.budget:,} tokens covers about {affordable:,} of them, taken at random.")


async def _label_all(
    judge: Judge, waiting: Iterator[Dialogue], count: int, output: Path, labels: dict[str, Label], result: Labelling
) -> None:
    budget = _Budget(judge.config.budget)
    failures_in_a_row = 0

    async def label_one(dialogue: Dialogue) -> None:
        nonlocal failures_in_a_row
        estimate = sum(judge.estimate_tokens(dialogue))
        if not budget.reserve(estimate):
            result.stopped_by = result.stopped_by or "budget"
            return
        made, tokens, failure = await judge.ask(dialogue)
        budget.settle(estimate, tokens)
        result.tokens += tokens
        if made:
            # Earlier labels are overwritten only once there is a new one.
            with writing(output), output.open("ab" if labels else "wb") as file:
                file.write(made.model_dump_json().encode() + b"\n")
            labels[made.key] = made
        elif failure:
            result.failed[failure] += 1
        else:
            result.unparsable += 1
        failures_in_a_row = 0 if made else failures_in_a_row + 1
        if failures_in_a_row >= _FAILURES_IN_A_ROW:
            result.stopped_by = "failures"
        advance(note=f"{result.tokens:,} tokens")

    async def work() -> None:
        while not result.stopped_by and (dialogue := next(waiting, None)):
            await label_one(dialogue)

    with progress("Labelling", count) as advance:
        async with judge.client:
            # The first goes alone: it shows whether the server works, and how far the estimate is from its count.
            await label_one(next(waiting))
            await asyncio.gather(*(work() for _ in range(judge.config.workers)))


class _Budget:
    """Requests under way hold their estimate, scaled by how far the estimates so far have fallen short."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spent = self._estimated = self._under_way = 0

    def reserve(self, estimate: int) -> bool:
        shortfall = max(1, self._spent / self._estimated) if self._estimated else 1
        if self._spent + shortfall * (self._under_way + estimate) > self._limit:
            return False
        self._under_way += estimate
        return True

    def settle(self, estimate: int, tokens: int) -> None:
        self._under_way -= estimate
        self._spent += tokens
        self._estimated += estimate if tokens else 0


def _stored_labels(path: Path) -> list[Label]:
    """Read a file of labels, without a last line that a killed run left half written."""
    *lines, last = path.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")
    labels = [Label.model_validate_json(line) for line in lines if line.strip()]
    try:
        return [*labels, Label.model_validate_json(last)]
    except ValueError:
        opening = b'{"format_version"'
        if not (last.startswith(opening) or opening.startswith(last.strip())):
            raise
        return labels


def _earlier_labels(path: Path, judge: Judge) -> dict[str, Label]:
    labels = _stored_labels(path) if path.exists() else []
    for each in labels:
        if (each.judge, each.rubric) != (judge.config.llm, judge.rubric_hash):
            other = f"the model {each.judge}" if each.judge != judge.config.llm else "another rubric"
            raise PairError(f"{path} holds labels by {other}. Choose another name, or pass --overwrite.")
    if labels and not judge.config.dry_run and not path.read_bytes().endswith(b"\n"):
        with lines_to(path) as file:  # so that the next label starts a line
            file.writelines(each.model_dump_json().encode() + b"\n" for each in labels)
    return {each.key: each for each in labels}


def _compare_with_real_outcomes(judged: np.ndarray, logs: Logs, result: Labelling) -> None:
    real = successes(logs.outcomes)
    both = np.isfinite(judged) & np.isfinite(real)
    if both.any():
        result.compared = int(both.sum())
        result.agreement = mean((judged == real)[both] * 1.0, logs.clusters[both])
        result.agreement_by_guessing = float(max(real[both].mean(), 1 - real[both].mean()))
