import random

import numpy as np

from pair_agent.dialogue import ROLES
from pair_agent.reward.data import Batch, HistoryCache
from pair_agent.reward.layers import _find_grams
from pair_agent.reward.text import SHAPE_BITS, TextTable, hash_grams, offsets_of


def test_places_agree_with_a_plain_reading_of_each_prefix():
    rng, words = random.Random(0), list("abcdef")
    for _ in range(50):
        dialogues = [
            [(rng.choice(["user", "agent", "tool"]), rng.choice(words)) for _ in range(rng.randint(0, 9))]
            for _ in range(3)
        ]
        prefixes = [
            (d, n) for d, turns in enumerate(dialogues) for n in range(len(turns) + 1) if n == 0 or rng.random() < 0.5
        ]
        flat, starts = [message for turns in dialogues for message in turns], offsets_of(list(map(len, dialogues)))
        table = TextTable.of(np.zeros((6, 1), np.float16), [hash_grams(word) for word in words])
        batch = Batch(
            table,
            starts,
            np.array([words.index(word) for _, word in flat], int),
            np.array([ROLES.index(role) for role, _ in flat], np.int8),
            np.array([d for d, _ in prefixes]),
            np.array([starts[d] + n for d, n in prefixes]),
            np.arange(6),
        )
        history = HistoryCache(None, None, table.grams[batch.rows] >> SHAPE_BITS, np.arange(len(flat)), None, None)
        rows, places = _find_grams(batch, history, table.grams >> SHAPE_BITS)
        for column, (d, n) in enumerate(prefixes):
            prefix = dialogues[d][:n]
            spoke = [0, 0, 0] + [index for index, (role, _) in enumerate(prefix) if role == "agent"]
            expected = [
                {word for role, word in prefix[spoke[-1] :] if role != "agent"},
                {word for role, word in prefix[spoke[-1] :] if role == "agent"},
                {word for role, word in prefix if role != "agent"},
                {word for role, word in prefix if role == "agent"},
                {word for _, word in prefix},
                {word for _, word in prefix[spoke[-3] :]},
            ]
            assert [
                {w for w, row in zip(words, rows, strict=True) if place[row, column]} for place in places
            ] == expected
