"""Settings of `pair eval`, `pair review` and `pair ab`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from pair_agent.agent.config import MAX_SAMPLES, GeneratorConfig
from pair_agent.envs.config import AgentName
from pair_agent.logs.options import LogOptions

Pick = Literal["uncertain", "at-odds", "random"]


class EvalConfig(LogOptions):
    model_config = ConfigDict(title="Evaluation")

    ratings: list[Path] = Field(default_factory=list)
    """A sheet from `pair review` with ratings filled in. Repeat the flag for several."""
    max_dialogues: PositiveInt = 2000
    """Score a sample of this size if there are more."""
    inherit: bool = True
    """Read the logs with the field names, roles and outcome map that the model was trained with."""
    keep_seen_groups: bool = False
    """Count new dialogues of groups that the model trained on as held out, as for groups that are customers."""
    all_new: bool = False
    """For a model that keeps no record of its training dialogues: it has seen none of these."""
    device: str | None = None
    """Such as cpu or cuda:1. By default a GPU if there is one."""
    cache_dir: Path | None = None
    """Where message vectors are kept between runs. By default $PAIR_CACHE, or the user's cache folder."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Equal seeds give equal results."""
    overwrite: bool = False
    """Replace an earlier output."""


class ReviewConfig(EvalConfig):
    model_config = ConfigDict(title="Review")

    pick: Pick = "at-odds"
    """The turns most at odds with their outcome, the most uncertain, or held-out ones at random for a fair check."""
    turns: int = Field(default=100, ge=1, le=100_000)
    """How many turns to put on the sheet."""


class AbConfig(GeneratorConfig):
    model_config = ConfigDict(title="A/B test")

    env: str = "booking-unseen"
    """The simulator's booking, flights or hotels, or your own environment as file.py:Class."""
    episodes: int = Field(default=500, ge=1, le=100_000)
    """How many users each agent meets. Both meet the same ones."""
    max_turns: PositiveInt = 50
    """An episode is stopped after this many agent turns."""
    agent: AgentName = "flawed"
    """The simulator's scripted agent that answers, if there is no --llm."""
    n: int = Field(default=5, ge=1, le=MAX_SAMPLES)
    """How many candidates a model picks from."""
    curve: list[int] = Field(default_factory=list)
    """An N at which to plot success. Repeat the flag. By default powers of two: to 32, or for an --llm up to --n."""
    baseline_model: str | None = None
    """A PAIR model that reranks for agent A, which otherwise sends its first sample."""
    baseline_agent: AgentName | None = None
    """Another scripted agent for A."""
    baseline_llm: str | None = None
    """Another language model for A, local or at the same upstream."""
    blind_logs: list[str] = Field(default_factory=list)
    """Logs from which to train a prefix-blind reward model, as a further arm."""
    prompt: str | None = None
    """The language models' system prompt. Examples may follow it, as in `[User]: ... [Agent]: ...`."""
    temperature: NonNegativeFloat = 1.0
    """Of the language models' samples."""
    max_tokens: PositiveInt = 64
    """The longest reply of a language model."""
    smallest_gain: PositiveFloat = 0.02
    """The least difference in success that is worth finding. The sample size still needed is for this, or more."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Equal seeds give equal users and samples."""
    overwrite: bool = False
    """Replace an earlier output."""

    @model_validator(mode="after")
    def _check_arms(self) -> Self:
        if self.baseline_agent and self.baseline_llm:
            raise ValueError("--baseline-agent and --baseline-llm both name agent A. Leave one of them out")
        if not all(1 <= n <= MAX_SAMPLES for n in self.curve):
            raise ValueError(f"--curve must be from 1 to {MAX_SAMPLES}")
        return self
