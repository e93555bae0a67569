"""Settings of `pair simulate`."""

from typing import Literal

from pydantic import ConfigDict, PositiveInt

from pair_agent.config import Config

AgentName = Literal["random", "flawed", "oracle"]


class SimulateConfig(Config):
    model_config = ConfigDict(title="Simulation")

    dialogues: PositiveInt = 2000
    """How many dialogues to generate."""
    agent: AgentName = "flawed"
    """Who answers the customers."""
    domain: Literal["flights", "hotels", "both"] = "both"
    """What the customers want to book."""
    unseen: bool = False
    """Use only the phrasings that are kept for evaluation."""
    seed: int = 0
    """Equal seeds give equal logs."""
