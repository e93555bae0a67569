"""The values here are those of release 0.2.0. A change that moves them changes what a seed trains."""

import shutil
from pathlib import Path

import pytest

from pair_agent.grid import run
from pair_agent.grid.config import GridConfig
from pair_agent.grid.trainer import Trainer
from pair_agent.runs import read_metrics


@pytest.mark.parametrize(
    ("bonuses", "losses"),
    [
        ({}, {"policy_loss": 0.0017867, "value_loss": 0.1480942, "entropy": 1.3559806}),
        ({"count_weight": 0.2, "rnd_weight": 0.2}, {"policy_loss": -0.0021043, "value_loss": 0.2046258}),
    ],
)
def test_a_seed_gives_the_same_losses_as_ever(bonuses, losses):
    trainer = Trainer(GridConfig(num_envs=16, rollout_steps=8, batch_size=64, **bonuses))
    metrics = [trainer.step() for _ in range(4)][-1]
    assert {name: metrics[name] for name in losses} == pytest.approx(losses, abs=1e-4)


def test_a_checkpoint_of_format_1_goes_on_as_it_would_have(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "plot", lambda *_: None)
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")
    earlier = read_metrics(folder)
    run.train(GridConfig(), folder, resume=True)
    rows = read_metrics(folder)
    assert (len(earlier), len(rows)) == (10, 20) and rows[:10] == earlier
    losses = {"value_loss": 1.904237, "entropy": 1.372960, "replay_loss": 1.491390, "ewc_penalty": 0.00012037}
    assert {name: rows[-1][name] for name in losses} == pytest.approx(losses, rel=1e-3)
