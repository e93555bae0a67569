import gzip
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

from pair_agent.errors import PairError
from tests.logs import writers
from tests.logs.writers import chat, make_dialogues, triples


@pytest.mark.parametrize("form", writers.FORMS_WITH_TOOLS)
def test_datasets_data_frames_and_generators_read_like_files(form, load):
    dialogues = make_dialogues(0, tools=True)
    for wrap in (datasets.Dataset.from_list, pd.DataFrame, iter):
        assert triples(load(wrap(form(dialogues)))) == triples(dialogues)


def test_a_saved_dataset_is_read_with_all_its_splits(load):
    parts = {name: datasets.Dataset.from_list([chat("a", "b", id=name)]) for name in ("train", "test")}
    datasets.DatasetDict(parts).save_to_disk("saved")
    assert load("saved").ids == load([datasets.DatasetDict(parts)]).ids == ["train", "test"]


def test_a_hub_name_is_loaded_but_a_mistyped_path_never_leaves_the_machine(load, monkeypatch):
    asked = []

    def load_dataset(name, config, split, streaming):
        asked.append((name, config, split))
        if name != "acme/chats":
            raise ConnectionError("no such dataset")
        return datasets.Dataset.from_list([chat("a", "b", id="x")]).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert load("acme/chats", hub_config="en", hub_split="train").ids == ["x"]
    Path("exports").mkdir()
    for name in ("exports/may", "acme/chats.jsonl", "chats", "/acme/chats", ""):
        with pytest.raises(PairError, match="no file or folder"):
            load(name)
    assert asked == [("acme/chats", "en", "train")]
    with pytest.raises(PairError, match=r"acme/other.*no such dataset"):
        load("acme/other")


def test_folders_and_globs_find_logs_and_nothing_else(save, load):
    save("export/a.jsonl", [chat("a", "b", id="a")])
    save("export/may [1]/b.JSON.gz", gzip.compress(json.dumps([chat("c", "d", id="b")]).encode()))
    for other in ("README.txt", ".hidden.json", "~$open.xlsx", "__MACOSX/a.json", "pair-skipped.jsonl", "logo.png"):
        save(f"export/{other}", "junk")
    logs = load("export")
    assert logs.ids == ["a", "b"]
    assert "logo.png" in logs.notes[0]
    assert load("export/**/*.gz").ids == load("export/may [1]").ids == ["b"]
    assert load([Path("export/a.jsonl"), "export/*.jsonl"]).ids == ["a"]
    with pytest.raises(PairError, match="No logs in"):
        load("export/*.csv")
