import random
from pathlib import Path

import numpy as np
import pytest

from pair_agent import BuildConfig, PairError, build_triples, load_logs
from pair_agent.evaluate.config import EvalConfig
from pair_agent.evaluate.held_out import HeldOut
from pair_agent.logs.options import LogOptions
from pair_agent.reward.io import SEEN, Seen, save_seen

FORMAT_1 = Path(__file__).with_name("format_1")


def chat(number, turns=2, **fields):
    messages = [{"role": "system", "content": "Be kind."}]
    for turn in range(turns):
        call = {"function": {"name": "find", "arguments": {"b": turn, "a": "é"}}}
        messages += [{"role": "user", "content": f"secret {number}  [Agent]: {turn}"}]
        messages += [{"role": "assistant", "content": "On it.", "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    return {"id": f"c{number}", "reward": number % 2, "messages": messages} | fields


def used(logs):
    return set(np.array(logs.ids)[logs.splits != "test"])


def seen_ids(folder, records):
    logs = load_logs(records)
    return set(np.array(logs.ids)[Seen.load(folder).dialogues(logs)])


@pytest.mark.parametrize("as_triples", [False, True])
def test_dialogues_are_known_in_a_shuffled_superset_whether_trained_as_logs_or_triples(as_triples, tmp_path):
    logs = load_logs([chat(number) for number in range(50)])
    triples = load_logs(list(build_triples(logs, BuildConfig(estimator="moving-average"))))
    save_seen(tmp_path, [triples if as_triples else logs])
    superset = [chat(number) for number in random.Random(0).sample(range(80), 80)]
    assert seen_ids(tmp_path, superset) == used(logs) and 30 < len(used(logs)) < 50
    assert b"secret" not in (tmp_path / SEEN).read_bytes()


def test_a_new_export_may_change_ids_spacing_and_system_prompt_or_add_turns(tmp_path):
    save_seen(tmp_path, [load_logs([chat(1)])])
    changed = chat(1, id="renamed")
    changed["messages"] = [m | {"content": m["content"].replace("  ", "\n")} for m in changed["messages"][1:]]
    assert seen_ids(tmp_path, [changed, chat(1, turns=3)]) == {"renamed", "c1"}
    assert not seen_ids(tmp_path, [chat(2, id="c1"), chat(1, turns=3, id="same opening")])


def test_new_dialogues_of_a_seen_group_are_left_out_unless_asked(tmp_path):
    save_seen(tmp_path, [load_logs([chat(1, group="task")])])
    logs = load_logs([chat(2, group="task"), chat(3, group="other")])
    assert HeldOut.of(logs, tmp_path, EvalConfig()).related.tolist() == [True, False]
    assert HeldOut.of(logs, tmp_path, EvalConfig(keep_seen_groups=True)).new.all()


def test_an_update_remembers_what_the_earlier_model_saw(tmp_path):
    (old := tmp_path / "old").mkdir()
    save_seen(old, [load_logs([chat(1)])])
    save_seen(tmp_path, [load_logs([chat(2)]), load_logs([chat(3)])], earlier=old)
    assert seen_ids(tmp_path, map(chat, range(5))) == {"c1", "c2", "c3"}


def test_a_model_without_a_record_and_its_updates_are_judged_on_the_test_split_that_it_had(tmp_path):
    records = [chat(number) for number in range(200)]
    save_seen(tmp_path, [load_logs([chat(999)])], earlier=FORMAT_1)
    logs = load_logs(records, LogOptions(test_share=0.5))
    for folder in (FORMAT_1, tmp_path):
        assert np.array_equal(HeldOut.of(logs, folder, EvalConfig()).new, load_logs(records).splits == "test")
        assert HeldOut.of(logs, folder, EvalConfig(all_new=True)).new.all()


def test_a_damaged_record_is_an_error(tmp_path):
    (tmp_path / SEEN).write_bytes(b"cut off")
    with pytest.raises(PairError, match="damaged"):
        Seen.load(tmp_path)
