"""Settings of `pair simulate` and `pair demo`."""

from typing import Literal

from pydantic import ConfigDict, Field, PositiveInt

from pair_agent.config import Config

AgentName = Literal["random", "flawed", "oracle"]
Domain = Literal["flights", "hotels", "both"]


class SimulateConfig(Config):
    model_config = ConfigDict(title="Simulation")

    dialogues: PositiveInt = 2000
    """How many dialogues to generate."""
    agent: AgentName = "flawed"
    """Who answers the customers."""
    domain: Domain = "both"
    """What the customers want to book."""
    tools: bool = False
    """Have the agent look up and book through tools."""
    llm: str | None = None
    """A local language model, by Hub name or folder, that answers in place of --agent."""
    unseen: bool = False
    """Use only the phrasings that are kept for evaluation."""
    seed: int = 0
    """Equal seeds give equal logs."""


class DemoConfig(Config):
    model_config = ConfigDict(title="Demo")

    dialogues: PositiveInt = 1500
    """How many simulated dialogues to learn from."""
    customers: PositiveInt = 300
    """How many new customers to test on."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Equal seeds give equal results."""
