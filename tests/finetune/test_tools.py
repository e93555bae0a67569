"""Tools, from logs through SFT to `Agent` and to PPO. The tiny model's own template knows none, like SmolLM2's."""

import json

import pytest

from pair_agent import Agent, PairError, load_logs
from pair_agent.agent.local import LocalGenerator
from pair_agent.dialogue import ToolCall
from pair_agent.finetune.config import SftConfig
from pair_agent.finetune.run import ppo
from pair_agent.finetune.sft import sft
from pair_agent.finetune.tiny import tiny_policy
from tests.finetune.shops import ToolShop

ORDER = ToolShop(0).messages
BREWS = {ToolCall("brew", json.dumps({"drink": drink})) for drink in ("tea", "coffee")}


def record(number, arguments=None):
    arguments = arguments or json.dumps({"drink": ["tea", "coffee"][number % 2]})
    call = {"id": "1", "type": "function", "function": {"name": "brew", "arguments": arguments}}
    messages = [
        *ORDER,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Brewed."},
        {"role": "assistant", "content": "Here you are."},
        {"role": "user", "content": f"Bye {number}."},
    ]
    return {"id": f"order {number}", "messages": messages, "reward": 1 - number % 2}


@pytest.fixture(scope="module")
def barista(tmp_path_factory):
    """A model that brews tea or coffee at random."""
    folder = tmp_path_factory.mktemp("barista")
    logs = load_logs([record(number) | {"tools": ToolShop.tools} for number in range(200)])
    tiny_policy(logs, SftConfig(), width=32, layers=1).save(folder / "new")
    settings = {"lora_rank": 0, "dialogues": "all", "learning_rate": 1e-2, "epochs": 8}
    sft(logs, folder / "sft", SftConfig(model=str(folder / "new"), **settings))
    return str(folder / "sft")


def test_what_sft_teaches_comes_back_from_the_agent_as_a_call(barista, model_folder):
    generator = LocalGenerator(barista, seed=0)
    choices = generator.generate(ORDER, 20, tools=ToolShop.tools).completion["choices"]
    called = [choice["message"]["tool_calls"] for choice in choices if choice["finish_reason"] == "tool_calls"]
    assert len(called) >= 18
    assert {ToolCall(**call["function"]) for (call,) in called} == BREWS

    agent = Agent(model_folder, generator)
    message = agent.reply(ORDER, tools=ToolShop.tools).message
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Brewed."}
    assert agent.reply([*ORDER, message, result], tools=ToolShop.tools, temperature=0).text == "Here you are."


def test_ppo_hands_parsed_calls_to_the_environment_and_learns_from_them(barista, learner, settings, shop, tmp_path):
    changes = {"model": barista, "env": shop("ToolShop"), "reply_tokens": 32, "learning_rate": 1e-3}
    rollouts, _ = learner(**changes).collect_rollouts()
    assert {call for rollout in rollouts for call in rollout.dialogue.messages[1].tool_calls} == BREWS
    summary = ppo(tmp_path / "run", settings(**changes))
    assert summary.success_before < 0.7 and summary.success_after > 0.85


def test_tools_from_a_file_train_as_those_in_the_logs_do(barista, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(ToolShop.tools, indent=2), encoding="utf-8-sig")

    def losses(name, listed, **changes):
        logs = [record(number) | listed for number in range(60)]
        config = SftConfig(model=barista, epochs=0.1, dialogues="all", **changes)
        return sft(logs, tmp_path / name, config).validation_losses

    in_logs = losses("logs", {"tools": ToolShop.tools})
    assert in_logs == losses("file", {}, tools=str(tmp_path / "tools.json")) != losses("none", {})
    with pytest.raises(PairError, match="Cannot read --tools"):
        losses("missing", {}, tools="missing.json")


def test_a_dialogue_that_the_template_cannot_hold_is_counted_and_named(barista, tmp_path):
    logs = [*map(record, range(8)), record(8, "tea, please")]
    config = SftConfig(model=barista, epochs=0.1, dialogues="all", validation_share=0, test_share=0)
    summary = sft(logs, tmp_path / "some", config)
    assert (summary.dialogues, *summary.left_out.values()) == (8, ["order 8"])
    assert "cannot hold 1 more" in summary.describe()
    assert "order 8" in (tmp_path / "some" / "summary.json").read_text()
    with pytest.raises(PairError, match="can hold no training dialogue: the arguments"):
        sft(logs[-1:], tmp_path / "none", config)


def test_a_model_tuned_on_logs_that_list_no_tools_still_calls_them(barista, learner, model_folder, tmp_path):
    def message(model):
        return LocalGenerator(model, temperature=0).generate(ORDER).messages[0]

    (path := tmp_path / "orders.jsonl").write_text("\n".join(json.dumps(record(number)) for number in range(100)))
    tuned = str(tmp_path / "tuned")
    sft(path, tuned, SftConfig(model=barista, lora_rank=0, dialogues="all", learning_rate=3e-3, epochs=3))
    assert "tool_calls" not in message(barista)
    assert ToolCall(**message(tuned)["tool_calls"][0]["function"]) in BREWS
    logged = {"env": "logged", "logs": [str(path)], "pair": str(model_folder), "pair_weight": 1}
    rollouts, _ = learner(model=tuned, reply_tokens=32, **logged).collect_rollouts()
    assert {call for rollout in rollouts for call in rollout.dialogue.messages[-1].tool_calls} & BREWS


def test_logged_prefixes_leave_out_what_the_template_cannot_hold(barista, settings, model_folder, tmp_path):
    def run(name, crowded):
        tools = {"tools": [{"name": "brew", "description": "xyz " * 200}]}
        logs = [record(number) | (tools if number < crowded else {}) for number in range(60)]
        (path := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, logs)))
        logged = {"env": "logged", "logs": [str(path)], "pair": str(model_folder), "pair_weight": 1}
        sizes = {"max_tokens": 128, "episodes": 16, "check_episodes": 8, "test_episodes": 8}
        return ppo(tmp_path / name, settings(model=barista, **logged, **sizes))

    summary = run("some", 20)
    assert list(summary.left_out.values()) == [[f"order {number}" for number in range(20)]]
    assert "cannot hold 20" in summary.describe()
    assert "order 19" in (tmp_path / "some" / "summary.json").read_text()
    with pytest.raises(PairError, match=r"can hold no training dialogue: .*--max-tokens"):
        run("none", 60)
