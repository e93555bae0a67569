import pytest
import safetensors.torch
import torch

from pair_agent.errors import PairError
from pair_agent.grid import run
from pair_agent.grid.config import GridConfig
from pair_agent.grid.trainer import Trainer
from pair_agent.runs import OutputFolder

TINY = {"num_envs": 8, "rollout_steps": 8, "steps": 1280, "window": 5}
GRID = TINY | {"size": 5, "max_steps": 12}
EVERYTHING = GRID | {
    "controls": ["normal", "reversed"],
    "density": 0.1,
    "start_size": 4,
    "scheduler": "progress",
    "count_weight": 0.2,
    "rnd_weight": 0.2,
    "epsilon_greedy": True,
    "exploration_share": 1,
    "noise_kl": 0.05,
    "replay": True,
    "replay_capacity": 400,
    "replay_priorities": True,
    "ewc": True,
    "fisher_samples": 4,
}


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr(run, "plot", lambda *_: None)


@pytest.fixture
def folder(tmp_path):
    run.train(GridConfig(**GRID), tmp_path)
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "settings",
    [GRID, EVERYTHING, TINY | {"env": "CartPole-v1"}, TINY | {"env": "FrozenLake-v1", "count_weight": 0.2}],
    ids=["default", "everything", "CartPole", "slippery FrozenLake"],
)
def test_a_run_interrupted_again_and_again_equals_an_unbroken_one(settings, tmp_path, monkeypatch):
    config = GridConfig(**settings, checkpoint_seconds=0)
    unbroken = run.train(config, tmp_path / "unbroken")
    step, breaks = Trainer.step, [64, 512, 960]

    def failing_step(trainer):
        metrics = step(trainer)
        if breaks and trainer.steps == breaks[0]:
            del breaks[0]
            raise KeyboardInterrupt
        return metrics

    monkeypatch.setattr(Trainer, "step", failing_step)
    for asked in (config, GridConfig(), config):
        with pytest.raises(KeyboardInterrupt):
            run.train(asked, tmp_path / "broken", resume=True)
        with (tmp_path / "broken" / run.METRICS).open("a") as log:
            log.write('{"step": "half a line that no checkpoint knows')
    run.train(GridConfig(), tmp_path / "broken", resume=True)
    assert contents(tmp_path / "broken")[run.METRICS] == contents(tmp_path / "unbroken")[run.METRICS]
    policy, saved_config = run.load_policy(tmp_path / "broken")
    torch.testing.assert_close(policy.state_dict(), unbroken.policy.state_dict(), rtol=0, atol=0)
    assert saved_config.model_dump() == config.model_dump()


def test_a_finished_run_can_be_lengthened(folder):
    assert run.train(GridConfig(steps=1920), folder, resume=True).steps == 1920
    assert len(contents(folder)[run.METRICS].splitlines()) == 30


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {}, "already holds a GridWorld run"),
        ({"size": 6}, {"resume": True}, "has --size 5"),
        ({"steps": 64}, {"resume": True}, "not cut"),
        ({}, {"resume": True, "overwrite": True}, "one of"),
        ({"env": "Nothing-v0"}, {"overwrite": True}, "Cannot make"),
        ({"env": "Pendulum-v1"}, {"overwrite": True}, "only Discrete"),
    ],
)
def test_a_refused_command_leaves_the_run_as_it_was(folder, settings, options, message):
    before = contents(folder)
    with pytest.raises(PairError, match=message):
        run.train(GridConfig(**settings), folder, **options)
    assert contents(folder) == before


def test_overwriting_replaces_the_run_and_nothing_else(folder):
    (folder / "notes.txt").write_text("mine")
    run.train(GridConfig(**GRID | {"steps": 64}), folder, overwrite=True)
    assert len(contents(folder)[run.METRICS].splitlines()) == 1
    assert (folder / "notes.txt").read_text() == "mine"


def test_the_files_of_another_job_are_never_replaced(tmp_path):
    (tmp_path / run.SETTINGS).write_text("epochs: 3")
    with pytest.raises(PairError, match="is not a GridWorld run"):
        run.train(GridConfig(**GRID), tmp_path, overwrite=True)


def test_two_processes_cannot_train_in_one_folder(folder):
    with OutputFolder(folder, run.GRID_FOLDER).locked(), pytest.raises(PairError, match="Another run"):
        run.train(GridConfig(), folder, resume=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"cut short", "is damaged"),
        (safetensors.torch.save({}, {"format_version": "2"}), "format version 2"),
        (safetensors.torch.save({}, {"format_version": "1", "state": '{"dict": []}'}), "does not hold"),
    ],
    ids=["cut short", "newer", "empty"],  # the bytes differ from process to process
)
def test_an_unreadable_policy_or_checkpoint_is_explained(tmp_path, data, message):
    for name in (run.POLICY, run.CHECKPOINT):
        (tmp_path / name).write_bytes(data)
    with pytest.raises(PairError, match=message):
        run.load_policy(tmp_path)
    with pytest.raises(PairError, match=message):
        run.train(GridConfig(), tmp_path, resume=True)


def test_naming_the_environment_again_resumes_with_the_runs_own_settings(tmp_path):
    first = run.train(GridConfig(env="CartPole-v1", steps=8, num_envs=2, rollout_steps=4), tmp_path)
    assert first.config.epochs == 4
    resumed = run.train(GridConfig(env="CartPole-v1"), tmp_path, resume=True)
    assert resumed.config.model_dump() == first.config.model_dump()
