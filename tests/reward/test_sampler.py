import json
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pair_agent.reward.validation import advantage_loss


def test_progressive_training_starts_on_experts_and_ends_on_everything(tmp_path, trained, recipe, desk, steps):
    experts = [{"messages": row["messages"]} for row in desk(60, agent="oracle", seed=1)]
    (tmp_path / "expert.json").write_text(json.dumps(experts))
    trained(
        desk(60),
        recipe("progressive", expert_logs=tmp_path / "expert.json", epochs=10, patience=1, outcome_field="reward"),
    )
    production = np.zeros(10)
    for [spec] in steps:
        production[spec.epoch] += len(spec.dialogues) * (spec.sampler.dataset.purpose == "main")
    everything = next(len(step[0].sampler.dialogues) for step in steps if step[0].sampler.dataset.purpose == "main")
    assert production[0] == 0
    assert production[1:3].sum() < production[3:5].sum()
    assert production[5] == everything


def test_a_curriculum_starts_with_clear_turns_and_ends_with_all(trained, recipe, desk, steps):
    trained(desk(120), recipe("curriculum", epochs=4, patience=4))
    first, second, last = (
        np.abs(np.concatenate([spec.build().targets for [spec] in steps if spec.epoch == epoch])) for epoch in (0, 1, 3)
    )
    assert np.nanmin(first) > np.nanmin(second) > last.min()
    assert np.isnan(first).mean() == pytest.approx(0.7, abs=0.05)


def test_a_frequent_template_weighs_less_whatever_its_numbers_and_names(trained, recipe, steps):
    replies = [f"Your ticket is {n}, says {'Ab' if n % 2 else 'Cd'}." for n in range(100)] + ["Try a restart."]
    logs = [
        {"messages": [{"role": "user", "content": f"Help {n}"}, {"role": "assistant", "content": reply}]}
        for n, reply in enumerate(replies)
    ]
    trained(logs, recipe("templates", expert=True, epochs=1))
    dataset = steps[0][0].sampler.dataset
    assert dataset.weights[:100] == pytest.approx(dataset.weights[100] / 10)
    assert dataset.weights.mean() == pytest.approx(1)


def test_damping_templates_takes_away_the_lead_of_a_frequent_one(trained, recipe):
    """After one prefix, a template is logged nine times as often as another reply, and so fits better by default."""
    prefix, template, rare = [{"role": "user", "content": "Help"}], "Your ticket is open.", "Try a restart."
    logs = [
        {"id": n, "messages": [*prefix, {"role": "assistant", "content": template if n % 10 else rare}]}
        for n in range(200)
    ]
    for n, row in enumerate(logs):
        row["messages"].append({"role": "user", "content": f"Bye {n}"})

    def lead_of_template(damping):
        config = recipe("templates", expert=True, epochs=12, patience=12, template_damping=damping)
        scores = trained(logs, config, f"damped {damping}").score(prefix, [template, rare])
        return scores[0] - scores[1]

    assert lead_of_template(0) > 1.5 > abs(lead_of_template(1))


def test_mse_equals_smooth_l1_on_small_errors_and_outweighs_it_on_large_ones():
    def loss(error, kind):
        example = SimpleNamespace(targets=np.array([error, np.nan]), target_weights=np.ones(2))
        return advantage_loss(torch.zeros(2), example, kind).item()

    assert loss(1, "mse") == pytest.approx(loss(1, "smooth-l1"))
    assert (loss(30, "mse"), loss(30, "smooth-l1")) == pytest.approx((150, 28.5))


def test_a_time_limit_anneals_and_ends_the_run(tmp_path, trained, quick, desk, steps, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: float(len(steps)))  # a step takes a second
    trained(desk(60), quick(epochs=1000, patience=1000, max_minutes=1.15))
    rows = [json.loads(line) for line in (tmp_path / "model" / "metrics.jsonl").read_text().splitlines()]
    rates = [row["learning_rate"] for row in rows if "learning_rate" in row]
    assert 55 < len(steps) < 69
    assert rates[-1] < 0.1 * max(rates)
