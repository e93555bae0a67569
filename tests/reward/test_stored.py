"""Version 0.2.0 wrote the models and the checkpoint beside this file, and gave their numbers."""

import json
import shutil
from pathlib import Path

import pytest

from pair_agent import Reranker, TrainConfig, train

HERE = Path(__file__).parent
LOGS = [json.loads(line) for line in (HERE / "checkpoint_1" / "logs.jsonl").read_text().splitlines()]
SETTINGS = {"encoder": "format_1/encoder", "precision": "fp32", "device": "cpu", "epochs": 3}


def logged(folder, name):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


@pytest.mark.parametrize("stored", ["format_1", "format_2"])
def test_a_stored_model_still_gives_the_scores_that_it_gave(monkeypatch, stored):
    monkeypatch.setattr("pair_agent.reward.encoder.has_fast_bf16", lambda device: False)
    for row in map(json.loads, (HERE / stored / "expected.jsonl").read_text().splitlines()):
        details = Reranker.load(HERE / stored).details(row["messages"], row["candidates"])
        for ours, expected in zip(details, row["details"], strict=True):
            assert ours == pytest.approx(expected, abs=0.005)


def test_a_seeded_run_has_the_losses_that_it_had(tmp_path, monkeypatch):
    monkeypatch.chdir(HERE)
    train(LOGS, tmp_path, TrainConfig(width=128, meaning_check=False, cross_validate=False, **SETTINGS))
    first_step = {"fit": 4.2433, "advantage": 0.1621, "anchor": 1.7326, "swap": 0.3164, "answer": 3.405}
    assert {name: logged(tmp_path, name)[0] for name in first_step} == pytest.approx(first_step, abs=0.002)
    assert logged(tmp_path, "training_loss") == pytest.approx([11.073, 10.7713, 10.3257], rel=0.003)
    assert logged(tmp_path, "validation_fit_loss") == pytest.approx([3.7507, 3.6015, 3.5092], rel=0.003)


def test_a_stored_checkpoint_resumes_and_ends_as_its_run_would_have(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(HERE)
    shutil.copytree(HERE / "checkpoint_1", tmp_path / ".unfinished")
    train(LOGS[:8], tmp_path, TrainConfig(width=16, batch_actions=16, resume=True, **SETTINGS))
    assert "Resuming from step 4" in capsys.readouterr().err
    assert logged(tmp_path, "validation_fit_loss") == pytest.approx([3.0633, 2.9628, 2.8732], rel=0.003)
