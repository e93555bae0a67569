"""The settings of a GridWorld run. This module imports neither torch nor NumPy, so that `--help` is quick."""

from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from pair_agent.config import Config, flag

MAX_DENSITY = 0.6
MAX_SIZE = 64


class Controls(StrEnum):
    """This says how the four actions are wired to the four moves."""

    NORMAL = "normal"
    REVERSED = "reversed"
    CLOCKWISE = "clockwise"
    ANTICLOCKWISE = "anticlockwise"


class WorldConfig(Config, title="GridWorld"):
    size: int = Field(default=12, ge=3, le=MAX_SIZE)
    """Cells along each side of the map."""
    density: float = Field(default=0.35, ge=0, le=MAX_DENSITY)
    """The share of cells that are obstacles."""
    min_distance: int = Field(default=1, ge=1)
    """The fewest steps from the start to the goal."""
    max_steps: int = Field(default=200, ge=1, le=10_000)
    """Steps after which an episode is cut off."""
    visit_counts: bool = True
    """Show the agent how often it has been on each of its four neighbours."""
    shaping: float = Field(default=0.1, ge=0)
    """Reward for each cell by which the Manhattan distance to the goal shrinks. 0 makes the reward sparse."""
    controls: list[Controls] = Field(default=[Controls.NORMAL], min_length=1)
    """The wiring of the actions. Repeat the flag for a sequence of tasks, with a cue in the state."""
    gamma: float = Field(default=0.99, gt=0, le=1)
    """The discount, of returns and of the shaping potential."""

    @model_validator(mode="after")
    def _check_world(self) -> Self:
        if len(set(self.controls)) < len(self.controls):
            raise ValueError("--controls names one wiring twice")
        if self.min_distance > self.max_steps:
            raise ValueError(f"No goal at --min-distance {self.min_distance} is within --max-steps {self.max_steps}")
        return self


class CurriculumConfig(Config, title="Curriculum"):
    curriculum: bool = True
    """Climb to the full task through easier levels."""
    scheduler: Literal["threshold", "progress", "fixed"] = "threshold"
    """Choose the level by success, by where success changes fastest, or in order with equal steps for each."""
    start_density: float = Field(default=0.05, ge=0, le=MAX_DENSITY)
    """The first level's density."""
    density_step: float = Field(default=0.05, ge=0.01)
    """The density that each level adds."""
    start_size: int | None = Field(default=None, ge=3)
    """The first level's map size, if the map is to grow."""
    start_distance: int | None = Field(default=None, ge=1)
    """The most steps to the goal at the first level, if the distance is to grow."""
    window: int = Field(default=100, ge=1)
    """Episodes over which success is judged."""
    promote_above: float = Field(default=0.8, ge=0, lt=1)
    """Success above which the next level begins."""
    demote_below: float = Field(default=0.3, ge=0, lt=1)
    """Success below which the level before returns."""

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        if self.demote_below > self.promote_above:
            raise ValueError(f"--demote-below {self.demote_below} exceeds --promote-above {self.promote_above}")
        return self


class PPOConfig(Config, title="PPO"):
    num_envs: int = Field(default=512, ge=1, le=16_384)
    """Environments stepped together."""
    rollout_steps: int = Field(default=4, ge=1, le=16_384)
    """Steps of each environment between updates."""
    epochs: int = Field(default=1, ge=1)
    """Passes over each rollout."""
    batch_size: int = Field(default=512, ge=2)
    """New steps in each gradient step."""
    width: int = Field(default=32, ge=1, le=4096)
    """Units in each hidden layer of the policy and of the critic."""
    depth: int = Field(default=2, ge=1, le=16)
    """Hidden layers of each."""
    policy_lr: float = Field(default=7e-3, gt=0, le=1)
    """The policy's learning rate."""
    value_lr: float = Field(default=2e-2, gt=0, le=1)
    """The critic's learning rate."""
    anneal_lr: bool = True
    """Lower both rates linearly to zero over the run."""
    clip: float = Field(default=0.2, gt=0)
    """How far from 1 the probability ratio may go before its gradient stops."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """GAE's trade of bias (0) for variance (1)."""
    entropy_weight: float = Field(default=0.02, ge=0)
    """The weight of the entropy bonus."""
    barrier_weight: float = Field(default=0.01, ge=0)
    """The weight of a penalty on ruling actions out, which keeps the policy able to learn a new task."""
    max_grad_norm: float = Field(default=0.5, gt=0)
    """The norm at which each network's gradient is clipped."""


class ExplorationConfig(Config, title="Exploration"):
    count_weight: float = Field(default=0.0, ge=0)
    """The weight of the bonus 1/sqrt(visits to the state); try 0.2 to 0.5."""
    count_scope: Literal["episode", "run"] = "episode"
    """Count visits within each episode, or over the whole run."""
    rnd_weight: float = Field(default=0.0, ge=0)
    """The weight of RND's novelty bonus; try 0.2 to 0.5."""
    epsilon_greedy: bool = False
    """Take a share of the actions at random."""
    epsilon_start: float = Field(default=0.4, ge=0, lt=1)
    """That share at first."""
    epsilon_end: float = Field(default=0.05, ge=0, lt=1)
    """That share in the end."""
    noise_kl: float = Field(default=0.0, ge=0)
    """Add noise to the policy's weights, enough to move it by this KL divergence; try 0.05."""
    exploration_share: float = Field(default=0.5, gt=0, le=1)
    """The share of the run over which epsilon falls and the bonuses fade to zero."""


class RetentionConfig(Config, title="Keeping earlier levels"):
    replay: bool = False
    """Mix steps of earlier levels into each batch."""
    replay_capacity: int = Field(default=200_000, ge=1, le=10_000_000)
    """Steps kept, shared equally between the levels."""
    replay_share: float = Field(default=0.2, gt=0, le=0.9)
    """The share of each batch that is replayed."""
    replay_priorities: bool = False
    """Replay steps with a large TD error more often."""
    policy_cloning: float = Field(default=0.1, ge=0)
    """How firmly the policy is held to what it was on replayed steps."""
    value_cloning: float = Field(default=0.05, ge=0)
    """The same for the critic."""
    ewc: bool = False
    """Hold the weights that earlier levels depend on in place."""
    ewc_strength: float = Field(default=0.03, gt=0)
    """The weight of EWC's penalty."""
    fisher_samples: int = Field(default=256, ge=1)
    """States on which the Fisher information is measured at each switch."""
    on_regression: Literal["rollback", "strengthen", "report"] = "rollback"
    """If an earlier level drops: restore good weights and strengthen any EWC, only the latter, or neither."""
    regression_tolerance: float = Field(default=0.15, ge=0, le=1)
    """The share of its best success that an earlier level may lose."""
    regression_retries: int = Field(default=3, ge=0)
    """How often to step in for each new level, before a drop is accepted."""
    regression_episodes: int = Field(default=50, ge=50, le=10_000)
    """Fixed maps for each level."""
    regression_every: int = Field(default=200_000, ge=1)
    """Steps between checks, besides those at each switch and at the end."""


class GridConfig(WorldConfig, CurriculumConfig, PPOConfig, ExplorationConfig, RetentionConfig, title="Run"):
    """These are all the settings of `pair grid train`."""

    steps: int = Field(default=2_000_000, ge=1)
    """Environment steps to train for, rounded up to whole rollouts."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """The same seed and settings give the same policy."""
    env: str | None = Field(default=None, min_length=1)
    """A Gymnasium environment with discrete actions, such as CartPole-v1, to train on in place of GridWorld."""
    checkpoint_seconds: float = Field(default=10.0, ge=0)
    """Time between checkpoints."""

    def __init__(self, **values: Any) -> None:
        """`env` brings defaults that suit slower environments. They must not pass for given when a run resumes."""
        super().__init__(**(_GYMNASIUM_DEFAULTS | values if values.get("env") else values))
        self.model_fields_set.intersection_update(values)

    @model_validator(mode="after")
    def _check_run(self) -> Self:
        if self.start_size and self.start_size > self.size:
            raise ValueError(f"--start-size {self.start_size} exceeds --size {self.size}")
        if self.on_regression == "strengthen" and not self.ewc:
            raise ValueError("--on-regression strengthen needs --ewc")
        if self.replay_priorities and not self.replay:
            raise ValueError("--replay-priorities needs --replay")
        if self.env:
            for name in [*WorldConfig.model_fields, *CurriculumConfig.model_fields, *RetentionConfig.model_fields]:
                if name not in ("gamma", "window") and getattr(self, name) != GridConfig.model_fields[name].default:
                    raise ValueError(f"{flag(name)} is for GridWorld, and has no effect on {self.env}")
        return self


_GYMNASIUM_DEFAULTS = {
    "steps": 200_000,
    "num_envs": 16,
    "rollout_steps": 64,
    "epochs": 4,
    "batch_size": 256,
    "width": 64,
    "policy_lr": 1e-3,
    "value_lr": 3e-3,
    "entropy_weight": 0.01,
}


class MapConfig(Config, title="Maps"):
    """These are the maps on which a trained policy is tried."""

    density: float | None = Field(default=None, ge=0, le=MAX_DENSITY)
    """The share of cells that are obstacles; by default the run's."""
    size: int | None = Field(default=None, ge=3, le=MAX_SIZE)
    """Cells along each side of the map; by default the run's."""
    min_distance: int | None = Field(default=None, ge=1)
    """The fewest steps from the start to the goal; by default the run's."""
    controls: Controls | None = None
    """One of the wirings that the run trained on."""
    seed: int = Field(default=0, ge=0)
    """Chooses the maps. No seed gives those of training."""


class EvalConfig(MapConfig, title="Evaluation"):
    episodes: int = Field(default=1000, ge=1)
    """Episodes to play, each on a new map."""
    moved: int = Field(default=3, ge=0, le=100)
    """Obstacles to move on each map for a second pass; 0 skips it."""
