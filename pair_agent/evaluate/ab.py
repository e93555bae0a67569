"""`pair ab`: two agents on an environment, or the two arms of what `pair serve` recorded."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from pair_agent.envs.agents import first_sample, reranked_by
from pair_agent.envs.booking import Booking
from pair_agent.envs.load import load_environment
from pair_agent.errors import PairError
from pair_agent.evaluate.arms import SUCCESS, Arm, ArmFigures, Conversation, compare, still_needed
from pair_agent.evaluate.config import AbConfig
from pair_agent.evaluate.intervals import FEWEST_CLUSTERS, Estimate
from pair_agent.evaluate.output import check_free, write_page
from pair_agent.evaluate.players import Chooser, Sampled, Source, oracle, play, prefix_blind, scripted
from pair_agent.logs.store import read_recorded
from pair_agent.logs.values import printable
from pair_agent.rerank.reranker import Reranker

_LONGEST_CURVE = 32


@dataclass(frozen=True)
class Comparison:
    verdict: str
    still_needed: int | None
    """Further pairs of episodes, or recorded conversations. 0 if the test is decided, and None if it cannot be told."""
    notes: list[str]
    arms: list[ArmFigures]
    """A, B, and any that are played for reference."""
    success_by_n: dict[str, dict[int, Estimate]] = field(default_factory=dict)

    def describe(self) -> str:
        lines = [self.verdict]
        for arm in self.arms:
            lines += ["", f"{arm.name}: {arm.conversations:,} conversations"]
            for name, figure in arm.figures.items():
                change = f"less A: {arm.less_a[name].text('+.3f')}" if arm.less_a else ""
                lines.append(f"  {printable(name).replace('_', ' '):22}{figure.text():28}{change}".rstrip())
        return "\n".join([*lines, "", *self.notes])


def ab_test(source: str | Path | None, output: str | Path | None = None, config: AbConfig | None = None) -> Comparison:
    """`source` is a store of recorded conversations, or the model that reranks for agent B, or None if B has none.

    The folder `output` gets ab.html and ab.json.
    """
    config = config or AbConfig()
    if output:
        check_free(Path(output), "ab", config.overwrite)
    is_file = source is not None and Path(source).expanduser().is_file()
    result = _recorded(Path(source or ""), config) if is_file else _played(source, config)
    if output:
        write_page(Path(output), "ab", result, config)
    return result


def _recorded(store: Path, config: AbConfig) -> Comparison:
    """Each conversation weighs the inverse of its arm's chance, so a hold-out share that changed biases nothing."""
    arms: dict[str, list[Conversation]] = {"held_out": [], "reranked": []}
    outside = 0
    for dialogue, arm, holdout, _, measures in read_recorded(store):
        if 0 < holdout < 1:
            chance = holdout if arm == "held_out" else 1 - holdout
            arms[arm].append(Conversation(dialogue.outcome, len(dialogue.actions), measures, 1 / chance))
        else:
            outside += 1
    if not all(arms.values()):
        raise PairError(f"{store} does not hold two arms to compare. Record some with `pair serve --holdout 0.1`.")
    results = compare([Arm("A, held out", arms["held_out"]), Arm("B, reranked", arms["reranked"])], paired=False)
    notes = ["Fix the sample size first. Looking again and again until an interval leaves out 0 finds false gains."]
    if outside:
        notes.append(f"{outside:,} conversations began while there was only one arm, and are left out.")
    if (known := results[1].less_a.get("outcome_known")) and (known.low > 0 or known.high < 0):
        notes.append("The arms differ in how often an outcome was posted, which can bias their success.")
    return _concluded(results, sum(map(len, arms.values())), "conversations", notes, config)


def _played(model: str | Path | None, config: AbConfig) -> Comparison:
    if not (model or config.baseline_model or config.baseline_agent or config.baseline_llm):
        raise PairError("Agents A and B are the same. Name a model to rerank for B, or another agent for A.")
    if config.blind_logs and not model:
        raise PairError("--blind-logs adds a rival to the model that reranks for B, and there is none.")
    env = load_environment(config.env)
    simulated = isinstance(env.start([0])[0].source, Booking)
    name_b, source_b = (
        config.llm or f"the {config.agent} agent",
        Sampled(config) if config.llm else scripted(config.agent),
    )
    name_a, source_a = name_b, source_b
    if config.baseline_llm:
        other = config.model_copy(update={"llm": config.baseline_llm, "adapter": None})
        name_a, source_a = config.baseline_llm, Sampled(other)
    elif config.baseline_agent:
        name_a, source_a = f"the {config.baseline_agent} agent", scripted(config.baseline_agent)
    chooser_a = reranked_by(Reranker.load(config.baseline_model)) if config.baseline_model else None
    choosers: dict[str, Chooser] = {}
    if model:
        choosers["PAIR"] = reranked_by(reranker := Reranker.load(model))
        choosers |= {"Oracle": oracle} if simulated else {}
        choosers |= {"Prefix-blind model": prefix_blind(reranker, config)} if config.blind_logs else {}

    played: dict[tuple[Source, Chooser, int], list[Conversation]] = {}

    def arm(name: str, source: Source, choose: Chooser | None, n: int) -> Arm:
        if not choose or n == 1:
            choose, n = first_sample, 1
        name += f", best of {n}" if n > 1 else ", first sample"
        if (source, choose, n) not in played:
            played[source, choose, n] = play(env, source, choose, n, config, name)
        return Arm(name, played[source, choose, n])

    # B goes first: a language model then draws all its candidates at once, and A finds the first of them ready.
    arms = [arm(f"B, {name_b}" + " with PAIR" * bool(model), source_b, choosers.get("PAIR"), config.n)]
    arms += [arm(name, source_b, choose, config.n) for name, choose in choosers.items() if name != "PAIR"]
    arms.insert(0, arm(f"A, {name_a}" + " with its PAIR" * bool(chooser_a), source_a, chooser_a, config.n))
    longest = config.n if config.llm else _LONGEST_CURVE
    sizes = sorted({1, config.n, *(config.curve or (2**power for power in range(longest.bit_length())))})
    curves = {}
    for name, choose in choosers.items():
        points = compare([arm(name, source_b, choose, n) for n in sizes], paired=True)
        curves[name] = {n: point.figures[SUCCESS] for n, point in zip(sizes, points, strict=True)}
    notes = ["This is a simulation. What holds here need not hold with real users."]
    if "PAIR" in curves:
        notes.append("Success by N: " + ", ".join(f"{n}: {x.value:.3f}" for n, x in curves["PAIR"].items()) + ".")
    return _concluded(compare(arms, paired=True), config.episodes, "episodes for each agent", notes, config, curves)


def _concluded(
    arms: list[ArmFigures],
    sample: int,
    unit: str,
    notes: list[str],
    config: AbConfig,
    curves: dict[str, dict[int, Estimate]] | None = None,
) -> Comparison:
    gain = arms[1].less_a[SUCCESS]
    needed, change = still_needed(gain, sample, config.smallest_gain), f"success changes by {gain.text('+.3f')}"
    if math.isnan(gain.low):
        verdict = f"Too early to tell: each arm needs at least {FEWEST_CLUSTERS} conversations with an outcome."
    elif gain.low > 0 or gain.high < 0:
        verdict = f"B does {'better' if gain.low > 0 else 'worse'} than A: {change}."
    elif needed:
        size = max(abs(gain.value), config.smallest_gain)
        verdict = f"Undecided: {change}. To find a difference of {size:.3f}, it takes about {needed:,} more {unit}."
    else:
        verdict = f"No difference: {change}, and one of {config.smallest_gain:g} would probably have shown."
    return Comparison(verdict, needed, notes, arms, curves or {})
