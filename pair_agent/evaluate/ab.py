"""`pair ab`: two agents on an environment, or the two arms of what `pair serve` recorded."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from xxhash import xxh32_intdigest

from pair_agent.agent.local import LocalGenerator
from pair_agent.dialogue import parse_rendered
from pair_agent.envs.agents import Chooser, first_sample, oracle_choice, pick, reranked_by, sample
from pair_agent.envs.booking import Booking
from pair_agent.envs.config import AgentName
from pair_agent.envs.load import load_environment
from pair_agent.envs.protocol import Environment, Episode, play_episodes
from pair_agent.errors import PairError
from pair_agent.evaluate.config import AbConfig, EvalConfig
from pair_agent.evaluate.held_out import load_logs_for
from pair_agent.evaluate.pages import write_page
from pair_agent.evaluate.sample import Sample
from pair_agent.evaluate.stats import (
    FEWEST_CLUSTERS,
    SUCCESS,
    Arm,
    ArmFigures,
    Conversation,
    Estimate,
    compare,
    still_needed,
)
from pair_agent.logs.corpus import digest
from pair_agent.logs.messages import parse_candidate
from pair_agent.logs.store import read_recorded
from pair_agent.logs.turns import costs_by_conversation
from pair_agent.logs.values import printable
from pair_agent.progress import progress
from pair_agent.rerank.reranker import Reranker
from pair_agent.runs import FolderKind, OutputFolder

AB_TEST = FolderKind("an A/B test", "ab.json", ("ab.html", "ab.settings.yaml"), shares_folder=True)
_LONGEST_CURVE = 32
_EPISODES_AT_ONCE, _REQUESTS_AT_ONCE = 250, 8
_SEEDS_PER_RUN = 100_003


@dataclass(frozen=True)
class Comparison:
    verdict: str
    still_needed: int | None
    """This counts pairs of episodes, or recorded conversations. It is 0 if the test is decided, and None if unknown."""
    notes: list[str]
    arms: list[ArmFigures]
    """These are A, B, and any that are played for reference."""
    success_by_n: dict[str, dict[int, Estimate]] = field(default_factory=dict)

    def describe(self) -> str:
        lines = [self.verdict]
        for arm in self.arms:
            lines += ["", f"{arm.name}: {arm.conversations:,} conversations"]
            for name, figure in arm.figures.items():
                change = f"less A: {arm.less_a[name].text('+.3f')}" if arm.less_a else ""
                lines.append(f"  {printable(name).replace('_', ' '):22}{figure.text():28}  {change}".rstrip())
        return "\n".join([*lines, "", *self.notes])


def ab_test(source: str | Path | None, output: str | Path | None = None, config: AbConfig | None = None) -> Comparison:
    """`source` is a store of recorded conversations, or the model that reranks for agent B, or None if B has none.

    The folder `output` gets ab.html and ab.json.
    """
    config = config or AbConfig()
    if output:
        OutputFolder(output, AB_TEST).check_free(config.overwrite)
    is_file = source is not None and Path(source).expanduser().is_file()
    result = _recorded(Path(source or ""), config) if is_file else _played(source, config)
    if output:
        write_page(OutputFolder(output, AB_TEST), result, config)
    return result


def _recorded(store: Path, config: AbConfig) -> Comparison:
    """Each conversation weighs the inverse of its arm's chance, so a hold-out share that changed biases nothing."""
    arms: dict[str, list[Conversation]] = {"held_out": [], "reranked": []}
    outside, costs = 0, costs_by_conversation(store)
    for dialogue, arm, holdout, _, measures in read_recorded(store):
        if 0 < holdout < 1:
            chance = holdout if arm == "held_out" else 1 - holdout
            measures = measures | costs.get(dialogue.id, {})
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
    agent_b = LlmSampler(config) if config.llm else ScriptedSampler(config.agent)
    agent_a: Sampler = agent_b
    if config.baseline_llm:
        agent_a = LlmSampler(config.model_copy(update={"llm": config.baseline_llm, "adapter": None}))
    elif config.baseline_agent:
        agent_a = ScriptedSampler(config.baseline_agent)
    chooser_a = reranked_by(Reranker.load(config.baseline_model)) if config.baseline_model else None
    choosers = _choosers(Reranker.load(model), env, config) if model else {}

    played: dict[tuple[Sampler, Chooser, int], list[Conversation]] = {}

    def arm(name: str, sampler: Sampler, choose: Chooser | None, n: int) -> Arm:
        if not choose or n == 1:
            choose, n = first_sample, 1
        name += f", best of {n}" if n > 1 else ", first sample"
        if (sampler, choose, n) not in played:
            played[sampler, choose, n] = _play_arm(env, sampler, choose, n, config, name)
        return Arm(name, played[sampler, choose, n])

    # B goes first: a language model then draws all its candidates at once, and A finds the first of them ready.
    arm_b = arm(f"B, {agent_b.name}" + " with PAIR" * bool(model), agent_b, choosers.get("PAIR"), config.n)
    references = [arm(name, agent_b, choose, config.n) for name, choose in choosers.items() if name != "PAIR"]
    arm_a = arm(f"A, {agent_a.name}" + " with its PAIR" * bool(chooser_a), agent_a, chooser_a, config.n)

    longest = config.n if config.llm else _LONGEST_CURVE
    powers_of_two = [2**power for power in range(longest.bit_length())]
    sizes = sorted({1, config.n, *(config.curve or powers_of_two)})
    curves = {}
    for name, choose in choosers.items():
        points = compare([arm(name, agent_b, choose, n) for n in sizes], paired=True)
        curves[name] = {n: point.figures[SUCCESS] for n, point in zip(sizes, points, strict=True)}
    notes = ["This is a simulation. What holds here need not hold with real users."]
    if "PAIR" in curves:
        notes.append("Success by N: " + ", ".join(f"{n}: {x.value:.3f}" for n, x in curves["PAIR"].items()) + ".")
    arms = compare([arm_a, arm_b, *references], paired=True)
    return _concluded(arms, config.episodes, "episodes for each agent", notes, config, curves)


def _choosers(reranker: Reranker, env: Environment, config: AbConfig) -> dict[str, Chooser]:
    """Return PAIR, and the ways of choosing that are played for reference."""
    choosers = {"PAIR": reranked_by(reranker)}
    if isinstance(env.start([0])[0].source, Booking):
        choosers["Oracle"] = lambda episodes, candidates: oracle_choice(_bookings(episodes), candidates)
    if config.blind_logs:
        settings = EvalConfig(seed=config.seed)
        logs = load_logs_for(reranker.folder, config.blind_logs, settings)
        blind = Sample.draw(logs, np.ones(len(logs), bool), reranker, settings)
        if not blind.targets_vary:
            raise PairError("The --blind-logs have no outcomes that differ, so no reward model can be trained on them.")
        choosers["Prefix-blind model"] = lambda _, candidates: [
            int(blind.score_blindly(list(map(parse_candidate, row))).argmax()) for row in candidates
        ]
    return choosers


def _play_arm(
    env: Environment, sampler: "Sampler", choose: Chooser, n: int, config: AbConfig, title: str
) -> list[Conversation]:
    def best_of_n(episodes: Sequence[Episode]) -> list[str]:
        return pick(episodes, sampler(episodes, n), choose)

    first_seed = config.seed * _SEEDS_PER_RUN
    seeds = range(first_seed, first_seed + config.episodes)
    conversations = []
    with progress(title, config.episodes) as advance:
        for start in range(0, config.episodes, _EPISODES_AT_ONCE):
            episodes = env.start(seeds[start : start + _EPISODES_AT_ONCE])
            turn_counts = play_episodes(episodes, best_of_n, config.max_turns, env.step, advance)
            for episode, turns in zip(episodes, turn_counts, strict=True):
                conversations.append(Conversation(episode.success, turns, episode.measures))
    return conversations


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


class Sampler(Protocol):
    name: str

    def __call__(self, episodes: Sequence[Episode], n: int) -> list[list[str]]:
        """Return up to `n` candidates for each. A larger `n` adds to them, so arms differ by their choices only."""


class ScriptedSampler:
    def __init__(self, agent: AgentName) -> None:
        self.name = f"the {agent} agent"
        self._agent = agent

    def __call__(self, episodes: Sequence[Episode], n: int) -> list[list[str]]:
        return [sample(self._agent, booking, n) for booking in _bookings(episodes)]


class LlmSampler:
    """What the language model drew for a conversation is kept, and serves every arm that gets there."""

    def __init__(self, config: AbConfig) -> None:
        self.name = str(config.llm)
        self._generator = config.generator(
            {"max_tokens": 64}, temperature=config.temperature, max_tokens=config.max_tokens
        )
        self._preamble = parse_rendered(f"[System]: {config.prompt}") if config.prompt else []
        self._greedy = config.temperature == 0
        self._drawn: dict[str, list[str]] = {}

    def __call__(self, episodes: Sequence[Episode], n: int) -> list[list[str]]:
        n = 1 if self._greedy else n
        keys = [f"{episode.seed} {digest(episode.messages)}" for episode in episodes]
        rows = [self._drawn.setdefault(key, []) for key in keys]
        for count in sorted({len(row) for row in rows if len(row) < n}):
            short = [index for index, row in enumerate(rows) if len(row) == count]
            chats = [[*self._preamble, *episodes[index].messages] for index in short]
            seeds = [xxh32_intdigest(keys[index].encode(), count) >> 2 for index in short]
            for index, texts in zip(short, self._draw(chats, seeds, n - count), strict=True):
                rows[index] += texts
        return [row[:n] for row in rows]

    def _draw(self, chats: list[list[Any]], seeds: list[int], n: int) -> list[list[str]]:
        if isinstance(self._generator, LocalGenerator):
            return [draw.texts for draw in self._generator.generate_many(chats, n, seed=seeds[0])]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(lambda chat, seed: self._generator.generate(chat, n, seed=seed).texts, chats, seeds))


def _bookings(episodes: Sequence[Episode]) -> list[Booking]:
    bookings = [each.source for each in episodes if isinstance(each.source, Booking)]
    if len(bookings) < len(episodes):
        raise PairError("The scripted agents can only play the booking simulator. Name a language model with --llm.")
    return bookings
