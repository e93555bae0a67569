import json
import random

import pytest

from benchmarks.failures import flaw_of, flawed_logs, score_all, shuffled
from pair_agent import load_logs
from pair_agent.dialogue import Dialogue, Message, ToolCall
from pair_agent.evaluate.failures import credit_of, find_failures, worst_credited


def failures_of(reranker, dialogues):
    scored = score_all(reranker, load_logs(dialogues))
    return scored, find_failures(scored, credit_of(scored))


@pytest.mark.slow
def test_the_planted_flaws_are_among_the_top_five_kinds(reranker):
    dialogues, flaws = flawed_logs(1500, seed=5)
    scored, failures = failures_of(reranker, dialogues)
    found = [flaw_of(kind, scored, flaws) for kind in failures.kinds]
    assert {flaw for flaw, purity in found if purity > 0.8} == {"asking again", "misconfirming", "stalling", "leaving"}


def test_only_flaws_are_found_and_none_with_shuffled_outcomes(reranker):
    dialogues, flaws = flawed_logs(200, seed=5)
    scored, failures = failures_of(reranker, dialogues)
    assert failures.kinds
    for kind in failures.kinds:
        assert flaw_of(kind, scored, flaws)[0] != "none" and len(kind._examples) == 3
        assert kind.success.low <= kind.success.value < min(kind.success.high, kind.success_elsewhere.value)
    assert failures_of(reranker, shuffled(dialogues, 0))[1].kinds == []


def run(task, number, order, outcome, error=None):
    def call(name, arguments, result, is_error=False):
        made = Message("agent", "", (ToolCall(name, json.dumps(arguments)),))
        return [made, Message("tool", result, is_error=is_error)]

    messages = [Message("user", f"Cancel my order, says customer {task}-{number}.")]
    messages += call("find", {"name": "typo"}, error, True) if error else []
    messages += call("find", {"name": task}, "Found") + call("cancel", {"order": order}, "Done")
    messages += [
        each for text in ("Done.", "Else?", "Bye.") for each in (Message("agent", text), Message("user", "ok"))
    ]
    return Dialogue(f"{task}-{number}", tuple(messages), outcome, str(task))


def test_a_call_that_no_successful_run_of_the_task_made_is_blamed_and_failing_calls_are_counted(reranker):
    runs = [run(task, n, task + 100 * (n == 0), int(n > 0)) for task in range(20) for n in range(3)]
    runs += [run(task, 9, task, 1, f"Error: user #{task} not found") for task in range(12)]
    runs += [run(0, 8, 0, 1, "Error: timed out")]
    scored, failures = failures_of(reranker, runs)
    assert [(kind._title, kind.count) for kind in failures.failing_calls] == [
        ("find fails: Error: user … not found", 12),
        ("find fails: Error: timed out", 1),
    ]
    worst = failures.kinds[0]
    assert (worst.tool, worst.count, worst.success.value, worst.success_elsewhere.value) == ("cancel", 20, 0, 1)
    assert worst.success.high > 0.05
    credit, starts = credit_of(scored), scored.sample.turns.action_starts
    for index, dialogue in enumerate(scored.sample.logs):
        assert dialogue.outcome or worst_credited(credit[starts[index] : starts[index + 1]])[0] == 1


def test_calls_do_not_stray_where_groups_are_customers_with_many_errands(reranker):
    rng = random.Random(0)
    runs = [run(customer, n, rng.random(), int(n > 0)) for customer in range(12) for n in range(3)]
    assert credit_of(score_all(reranker, load_logs(runs))).min() > 0


def test_outcomes_are_broken_down_by_any_field(pair, model_folder, desk, tmp_path):
    records = desk(30, seed=9)
    for number, record in enumerate(records):
        record["reward"] = int(number % 3 == 0)
        record["meta"] = {"prompt": ["<b>v2</b>", "v1", None][number % 3], "beta": number < 6, "heat": 0.7}
    (logs := tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = [each for name in ("prompt", "beta", "heat") for each in ("--by", f"meta.{name}")]
    status, printed = pair("eval", model_folder, logs, "-o", tmp_path, *flags)
    assert status == 0, printed
    by = json.loads((tmp_path / "report.json").read_text())["by"]
    slices = {each["value"]: (each["dialogues"], each["success"]["value"]) for each in by["meta.prompt"]}
    assert slices == {"<b>v2</b>": (10, 1), "v1": (10, 0), "(none)": (10, 0)}
    assert [[each["dialogues"] for each in by[name]] for name in ("meta.beta", "meta.heat")] == [[24, 6], [30]]
    assert "<b>v2" not in (tmp_path / "report.html").read_text()
    assert "--by 'promt': no record" in pair("eval", model_folder, logs, "-o", tmp_path / "new", "--by", "promt")[1]
    assert "pipe" in pair("eval", model_folder, "-", "-o", tmp_path / "new", "--by", "id")[1]
