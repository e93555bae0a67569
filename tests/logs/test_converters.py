import gzip
import io
import json
import sys
import tarfile
import zipfile

import pytest

from data import convert, convert_crosswoz, convert_sgd, convert_star, convert_taubench
from tests.logs.writers import chat, said

HELLO = [("user", "Hi"), ("agent", "Hello")]
SGD = {
    "dialogue_id": "1_0",
    "turns": [{"speaker": s, "utterance": u} for s, u in (("USER", "Hi"), ("SYSTEM", "Hello"))],
}


def star(number, *answers, level="Complete", several=False):
    events = [
        ("UserGuide", "instruct", "Secret goal"),
        ("User", "utter", "Hi"),
        ("Wizard", "request_suggestions", "greet"),
        ("Wizard", "pick_suggestion", "Hello"),
    ]
    return {
        "DialogueID": number,
        "CompletionLevel": level,
        "Scenario": {"MultiTask": several},
        "Events": [dict(zip(("Agent", "Action", "Text"), event, strict=True)) for event in events],
        "UserQuestionnaire": [{"Question": question, "Answer": answer} for question, answer in answers],
    }


def test_sgd_is_read_gzipped_or_from_a_clones_train_split(save, load):
    save("packed/train/dialogues_001.json.gz", gzip.compress(json.dumps([SGD]).encode()))
    for split in ("train", "dev"):
        save(f"clone/{split}/dialogues_001.json", json.dumps([SGD]))
    for folder in ("packed", "clone", "clone/dev"):
        assert list(convert_sgd.raw_dialogues(folder)) == [SGD]
        assert [(said(d), d.outcome) for d in load(convert_sgd.records(folder))] == [(HELLO, None)]


def test_star_succeeds_only_if_every_task_question_got_a_yes(save, load):
    dialogues = [
        star(1, ("Did it book your train?", True), ("Did it say something about rain?", False)),
        star(2, ("Did it find a train?", True), ("Did it book your train?", False)),
        star(3, ("Did it stay calm?", True)),
        star(4, ("Did it book your train?", True), several=True),
        star(5, level="DisconnectDuringDialogue"),
    ]
    for dialogue in dialogues:
        save(f"clone/dialogues/{dialogue['DialogueID']}.json", json.dumps(dialogue))
    with tarfile.open(save("packed/dialogues.tar.xz", b""), "w:xz") as archive:
        archive.add("clone/dialogues", "dialogues")
    for folder in ("clone", "packed"):
        logs = load(convert_star.records(folder))
        assert [(said(d), d.outcome) for d in logs] == [(HELLO, outcome) for outcome in (1, 0, None, None)]


def test_taubench_groups_trials_by_domain_and_task_and_drops_the_gold_actions(save, load):
    traj = chat("Hi", "Hello")["messages"]
    episodes = [{"task_id": 3, "trial": n, "reward": n, "info": "GOLD", "traj": traj} for n in (0, 1)]
    for name in ("one-airline", "two-airline", "one-retail"):
        save(f"clone/historical_trajectories/{name}.json", json.dumps(episodes))
    save("clone/tau_bench/users.json", "{}")
    records = list(convert_taubench.records("clone"))
    assert "GOLD" not in json.dumps(records)
    assert [d.group for d in load(records)] == ["airline-3"] * 2 + ["retail-3"] * 2 + ["airline-3"] * 2


def test_crosswoz_converts_from_the_command_line(save, load, monkeypatch):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        turns = [{"role": "usr", "content": "你好", "dialog_act": []}, {"role": "sys", "content": "您好"}]
        archive.writestr("val.json", json.dumps({"7": {"messages": turns}}))
    save("clone/data/crosswoz/val.json.zip", file.getvalue())
    save("clone/data/multiwoz/val.json.zip", b"another corpus")
    monkeypatch.setattr(sys, "argv", ["convert", "clone", "-o", "out.jsonl"])
    convert.run(convert_crosswoz.records, "")
    assert [said(d) for d in load("out.jsonl")] == [[("user", "你好"), ("agent", "您好")]]
    with pytest.raises(SystemExit, match="Found no"):
        convert.run(convert_sgd.records, "")
    assert len(load("out.jsonl")) == 1
