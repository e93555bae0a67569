from pathlib import Path

import pytest

from pair_agent import Reranker, TrainConfig, train
from pair_agent.reward.trainer import Trainer

RECIPES = Path(__file__).parents[2] / "recipes"
ASKED = [{"role": "user", "content": "I need to book a flight. I'm flying to Oslo."}]
REPLIES = ["What date do you fly?", "Where are you flying to?", "Glad I could help, bye!"]


@pytest.fixture
def recipe(tiny_encoder):
    """A recipe of the repository, made quick."""
    small = {"encoder": tiny_encoder, "epochs": 2, "width": 32, "meaning_check": False, "cross_validate": False}
    return lambda name, **changes: TrainConfig.load(RECIPES / f"train_{name}.yaml", **small | changes)


@pytest.fixture
def trained(tmp_path):
    def run(logs, config, name="model"):
        train(logs, tmp_path / name, config)
        return Reranker.load(tmp_path / name)

    return run


@pytest.fixture
def steps(monkeypatch):
    """The specs of each step that training takes."""
    taken, step = [], Trainer._step
    monkeypatch.setattr(Trainer, "_step", lambda self, specs, done: taken.append(specs) or step(self, specs, done))
    return taken
