import shutil

import numpy as np
import pytest
import torch

from pair_agent import Reranker, train
from pair_agent.dialogue import Message, ToolCall
from pair_agent.errors import PairError
from pair_agent.reward.meaning import MeaningCheck
from tests.reward.shop import call

ASKED = [
    {"role": "user", "content": "I want to cancel order W123."},
    {"role": "assistant", "content": "Order W123 is pending, so it can be cancelled. Do you confirm?"},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, desk, quick):
    folder = tmp_path_factory.mktemp("checked") / "model"
    train(desk(12), folder, quick(meaning_check=None))
    return folder


@pytest.fixture(scope="module")
def checked(folder):
    return Reranker.load(folder)


def test_our_pass_over_a_context_equals_the_librarys():
    check = MeaningCheck.load(dtype=torch.float32)
    (row,) = check.rows([Message("user", "word " * 100), Message("agent", "other " * 100)], [Message("agent", "Hi.")])
    ids, positions, segments = (torch.tensor([part]) for part in row)
    context = segments[0] == 0
    expected = check.backbone.deberta(ids[:, context]).last_hidden_state
    torch.testing.assert_close(check._encode(ids, positions, segments)[:, context], expected, atol=1e-3, rtol=0)


def test_pruning_equals_silencing_the_same_units_and_survives_saving(tmp_path):
    check = MeaningCheck.load(dtype=torch.float32)
    rows = check.rows(
        [Message("user", "Two tickets, please.")], [Message("agent", "Two it is."), Message("agent", "No.")]
    )
    whole = check(rows)
    kept = {
        "deberta.encoder.layer.2.attention.output.dense": torch.arange(384) // 64 % 3 > 0,
        "deberta.encoder.layer.5.output.dense": torch.arange(1536) % 2 > 0,
    }
    for name, mask in kept.items():
        check.backbone.get_submodule(name).weight.data *= mask
    silenced = check(rows)
    check.prune(kept)
    check.save(tmp_path)
    loaded = MeaningCheck.load(tmp_path, torch.float32)
    loaded.head = check.head

    assert not torch.allclose(silenced, whole, atol=1e-2)
    assert loaded.backbone.deberta.encoder.layer[5].intermediate.dense.weight.shape == (768, 384)
    torch.testing.assert_close(loaded(rows), silenced, atol=1e-3, rtol=0)


def test_a_model_of_other_logs_knows_a_refusal_from_a_yes(checked):
    candidates = [call("cancel_pending_order", order_id="W123"), "Understood, I will leave the order as it is."]
    for answer, best in (("Yes, I confirm.", 0), ("Do NOT cancel my order.", 1)):
        rows = checked.details([*ASKED, {"role": "user", "content": answer}], candidates)
        assert rows[best].soundness > 0.5 > rows[1 - best].soundness


def test_only_values_that_no_message_holds_are_marked_however_old_the_message(checked):
    check = checked.model.meaning
    prefix = [Message("system", "The customer is in Rome."), Message("user", "Where is my order W4821?")]
    prefix += [Message("agent", "One moment."), Message("user", "Fine.")] * 5
    lookup = ToolCall("get_order", '{"id": "W4821", "count": 48}')
    (row,) = check.rows(prefix, [Message("agent", "It goes from Oslo to *Rome* today.", (lookup,))])
    assert check.tokenizer.decode(row.ids).endswith("from * Oslo to Rome today. Call get order: id: W4821, count: * 48")


@pytest.mark.parametrize(
    ("said", "reply", "marked"),
    [
        ("Send 1200", "Sending $1,200.00 now.", False),
        ("Two people", "A table for 2.", False),
        ("It is 12.5 kg", "That is 5 kg.", True),
        ("I am planning a trip", "Thanks, Ann.", True),
        ("0" * 1_000_000, "0 " * 300, True),
        ("Hello", "word " * 1000 + "room 12", True),
    ],
    ids=["amount", "number word", "part of a number", "part of a word", "huge history", "end of a long reply"],
)
def test_values_are_compared_whole_and_by_amount(checked, said, reply, marked):
    check = checked.model.meaning
    (row,) = check.rows([Message("user", said)], [Message("agent", reply)])
    assert ("*" in check.tokenizer.decode(row.ids)) == marked


def test_a_candidate_is_as_sound_alone_as_among_many_in_any_order(checked):
    candidates = [f"Your order of {count} lamps is {'very ' * count}late." for count in range(24)]
    together = [row.soundness for row in checked.details(ASKED, candidates)]
    backwards = [row.soundness for row in checked.details(ASKED, candidates[::-1])][::-1]
    alone = [checked.details(ASKED, [candidate])[0].soundness for candidate in candidates[::8]]
    assert backwards == pytest.approx(together, abs=0.02)
    assert alone == pytest.approx(together[::8], abs=0.02)


def test_empty_and_huge_texts_stay_finite(checked):
    requests = [
        ([], ["", "[SEP] [CLS]"]),
        (ASKED, []),
        ([{"role": "user", "content": "x y " * 50_000}], ["z " * 50_000]),
    ]
    rows = checked.score_many(requests)
    assert list(map(len, rows)) == [2, 0, 1]
    assert np.isfinite([*rows[0], *rows[2]]).all()


def test_the_folder_holds_the_whole_check_and_is_refused_without_it(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("meaning"))
    with pytest.raises(PairError, match="it has no meaning/"):
        Reranker.load(copy)
