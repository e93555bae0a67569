import random
import re
import sys
from pathlib import Path

import pytest

from pair_agent import Reranker, train
from pair_agent.reward.text import MAX_GRAMS, SHAPE_BITS, hash_grams


def hashes(text):
    return set((hash_grams(text) >> SHAPE_BITS).tolist())


def numbers(count):
    return " ".join(map(str, random.Random(0).choices(range(100_000, 1_000_000), k=count)))


def test_words_match_across_case_width_and_suffixes():
    assert hashes("OSLO 5 pm") == hashes("oslo, ５pm")
    assert hashes("March 3") <= hashes("march 03rd")
    assert hashes("北京") <= hashes("我想去北京玩")
    assert not hashes("March 3") <= hashes("3 people in March")


def test_a_text_with_too_many_grams_keeps_those_at_both_ends():
    kept = hashes(f"from Oslo {numbers(30_000)} Cairo {numbers(60_000)[210_000:]} to Lima")
    assert len(kept) == MAX_GRAMS
    assert hashes("from Oslo") | hashes("to Lima") <= kept
    assert not hashes("Cairo") & kept


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_a_7_mb_message_is_trained_on_and_scored_in_under_400_mb(tmp_path, desk, quick):
    def peak_megabytes():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000

    logs, huge, config = desk(6), numbers(1_000_000), quick(epochs=1, validation_share=0, test_share=0)
    train(logs, tmp_path / "small", config)  # loads the libraries
    logs[0]["messages"][1]["content"] = huge
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = peak_megabytes()
    train(logs, tmp_path / "model", config)
    Reranker.load(tmp_path / "model").score([{"role": "tool", "content": huge}], [huge, "Thanks."])
    assert peak_megabytes() - before < 400


def word_hashes(text):
    return set(hash_grams(text) >> SHAPE_BITS)


@pytest.mark.parametrize(
    ("one", "other"),
    [("$10.05", "$10.5"), ("-50", "50"), ("$50", "€50"), ("-$50", "$50"), ("10,05", "10,5"), ("1.5", "15")],
)
def test_different_numbers_have_different_hashes(one, other):
    assert word_hashes(f"it is {one} now") != word_hashes(f"it is {other} now")


@pytest.mark.parametrize(
    ("one", "other"),
    [("1,200", "1200"), ("$1,200.00", "$1200"), ("10.50", "10.5"), ("Two", "2"), ("−5", "-5"), ("05", "5")],
)
def test_equal_numbers_have_equal_hashes(one, other):
    assert word_hashes(f"it is {one} now") == word_hashes(f"it is {other} now")


@pytest.mark.parametrize("text", ["2027-01-02", "2.1.2027", "ab-2"])
def test_a_dash_or_dot_inside_a_date_or_id_is_no_sign_or_decimal(text):
    assert word_hashes("2") <= word_hashes(text)
