import itertools
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pair_agent import PairError, Reranker, train
from pair_agent.reward.io import MODEL_FOLDER
from pair_agent.reward.trainer import Trainer
from pair_agent.runs import OutputFolder
from tests.reward.conftest import ASKED, REPLIES


class Killed(BaseException):
    pass


def files_of(folder):
    names = ("pair.json", "pair.safetensors", "importance.safetensors", "encoder/model.safetensors", "metrics.jsonl")
    return [(folder / name).read_bytes() for name in names]


def interrupt(monkeypatch, owner, name, call, job):
    """Run a job until the `call`th call of a method. False if it finished before that."""
    calls, method = itertools.count(1), getattr(owner, name)

    def dying(*arguments, **keywords):
        if next(calls) == call:
            raise Killed
        return method(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, dying)
        try:
            job()
        except Killed:
            return True
    return False


@pytest.mark.parametrize("settings", [{"width": 128}, {"tuning": "lora", "curriculum": True, "accumulate": 2}])
def test_a_run_that_is_interrupted_again_and_again_equals_an_unbroken_one(tmp_path, desk, quick, monkeypatch, settings):
    logs, config = desk(40), quick(epochs=3, checkpoint_seconds=0, resume=True, **settings)
    train(logs, tmp_path / "unbroken", config)
    stops = 0
    while interrupt(monkeypatch, Trainer, "_step", 5, lambda: train(logs, tmp_path / "broken", config)):
        stops += 1
    assert stops >= 2
    assert files_of(tmp_path / "broken") == files_of(tmp_path / "unbroken")
    assert not (tmp_path / "broken" / ".unfinished").exists()


@pytest.mark.parametrize("rename", [1, 3, 7])
def test_a_model_that_was_being_replaced_is_never_a_mixture(tmp_path, desk, quick, monkeypatch, rename):
    logs, config = desk(10), quick(epochs=1, seed=1, overwrite=True, tuning="full", tuning_share=1)
    train(logs, tmp_path / "new", config)
    train(logs, tmp_path / "model", quick(epochs=1))
    moves, replace = itertools.count(1), Path.replace

    def dying(source, target):
        if target.parent == tmp_path / "model" and next(moves) == rename:
            raise Killed
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "replace", dying)
        train(logs, tmp_path / "model", config)
    with pytest.raises(PairError, match="--resume"):
        Reranker.load(tmp_path / "model")
    train(logs, tmp_path / "model", config.model_copy(update={"resume": True, "overwrite": False}))
    assert files_of(tmp_path / "model") == files_of(tmp_path / "new")


def test_resume_neither_replaces_another_model_nor_takes_another_runs_checkpoint(tmp_path, desk, quick, monkeypatch):
    logs = desk(20)
    interrupt(monkeypatch, Trainer, "_step", 3, lambda: train(logs, tmp_path, quick(checkpoint_seconds=0)))
    for other_logs, config in ((logs, quick(resume=True, seed=1)), (logs[1:], quick(resume=True))):
        with pytest.raises(PairError, match="other logs, settings"):
            train(other_logs, tmp_path, config)
    summary = train(logs, tmp_path, quick(resume=True))
    written = (tmp_path / "pair.json").stat().st_mtime_ns
    assert train(logs, tmp_path, quick(resume=True)) == summary
    with pytest.raises(PairError, match="--overwrite"):
        train(logs, tmp_path, quick(resume=True, seed=1))
    assert (tmp_path / "pair.json").stat().st_mtime_ns == written


def test_a_damaged_checkpoint_and_a_second_run_get_clear_errors(tmp_path, desk, quick, monkeypatch):
    interrupt(monkeypatch, Trainer, "_step", 2, lambda: train(desk(20), tmp_path, quick(checkpoint_seconds=0)))
    [checkpoint] = tmp_path.rglob("checkpoint.pt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
    with pytest.raises(PairError, match="damaged"):
        train(desk(20), tmp_path, quick(resume=True))
    with OutputFolder(tmp_path, MODEL_FOLDER).locked(), pytest.raises(PairError, match="Another run"):
        train(desk(20), tmp_path, quick())


@pytest.mark.slow
def test_kill_9_at_random_moments_changes_nothing(tmp_path, desk, tiny_encoder):
    (tmp_path / "logs.json").write_text(json.dumps(desk(150)))
    command = [sys.executable, "-m", "pair_agent", "train", tmp_path / "logs.json", "--encoder", tiny_encoder]
    command += ["--epochs", "6", "--width", "128", "--checkpoint-seconds", "0", "--resume", "-o"]
    rng, kills = random.Random(0), 0
    for awaited in ("Chose", "Epoch", "Epoch", "Trained for", None):
        with subprocess.Popen([*command, tmp_path / "broken"], stderr=subprocess.PIPE, text=True) as process:
            if awaited and any(line.startswith(awaited) for line in process.stderr):
                time.sleep(rng.random() * 0.3)
                process.kill()
                kills += 1
            process.communicate()
    subprocess.run([*command, tmp_path / "unbroken"], check=True)
    assert (kills, process.returncode) == (4, 0)
    assert files_of(tmp_path / "broken") == files_of(tmp_path / "unbroken")


def test_metrics_reach_the_file_and_tensorboard(tmp_path, desk, quick):
    train(desk(30), tmp_path, quick(tracker="tensorboard"))
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(tmp_path / "trackers" / "pair")).Reload()
    for name, count in (("validation_fit_loss", 2), ("advantage", 1)):
        logged = {row["step"]: row[name] for row in rows if name in row}
        assert len(logged) == count
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(logged)
    for tracker, cause in (("tensorbored", "not one of"), ("wandb", "pip install wandb")):
        with pytest.raises(PairError, match=cause):
            train(desk(30), tmp_path / "other", quick(tracker=tracker))


def test_the_card_is_the_hubs_kind_and_a_readme_of_ones_own_stays(tmp_path, desk, quick):
    summary = train(desk(30), tmp_path, quick(description="chats\n<img src=x>"))
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.library_name == "pair_agent"
    assert f"{summary.selection:.0%}" in card.text
    assert "\n    <img" in card.text
    (tmp_path / "README.md").write_text("Mine")
    train(desk(30), tmp_path, quick(overwrite=True))
    assert (tmp_path / "README.md").read_text() == "Mine"


def test_a_model_loads_by_its_hub_name_and_a_mistyped_path_is_not_one(tmp_path, model_folder, reranker, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--acme--desk", "a" * 40
    shutil.copytree(model_folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    for name in ("acme/desk", f"acme/desk@{commit}"):
        assert Reranker.load(name).score(ASKED, REPLIES) == pytest.approx(reranker.score(ASKED, REPLIES), abs=0.02)
    with pytest.raises(PairError, match="not a folder, nor a PAIR model"):
        Reranker.load("acme/other")
    with pytest.raises(PairError, match="has no pair"):
        Reranker.load("hub/modle")
