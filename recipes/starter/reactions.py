"""Train the classifier that finds users' objections in logs."""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from scipy.special import expit

from pair_agent.dialogue import Dialogue
from pair_agent.progress import say
from pair_agent.reward.advantages import OBJECTION_THRESHOLD, reaction_features
from pair_agent.reward.regression import design_matrix, fit_logistic

ORDINARY_MESSAGES = {"sgd": 12_000, "star": 5000, "taubench": 600}
"""Nearly all of the corpora's user messages object to nothing, so a sample of them stands for ordinary talk."""
PENALTY = 0.5


def train_reactions(corpora: dict[str, Sequence[Dialogue]], output: Path) -> None:
    lines = Path(__file__).with_name("reactions.tsv").read_text(encoding="utf-8").splitlines()
    examples = [(text, label != "none") for label, text in (line.split("\t") for line in lines)]
    written = len(examples)
    for name, count in ORDINARY_MESSAGES.items():
        texts = [message.content for each in corpora[name] for message in each.messages if message.role == "user"]
        examples += [(text, False) for text in random.Random(0).sample(texts, min(count, len(texts)))]
    rows = [reaction_features(text) for text, _ in examples]
    labels = np.array([label for _, label in examples], float)
    hashes, counts = np.unique(np.concatenate(rows), return_counts=True)
    hashes = hashes[counts > 1]
    features = design_matrix(rows, hashes)

    held_out = np.arange(len(rows)) % 5 == 0
    weights = fit_logistic(features[np.flatnonzero(~held_out)], labels[~held_out], PENALTY)
    flagged, is_written = expit(features @ weights) > OBJECTION_THRESHOLD, np.arange(len(rows)) < written
    say(
        f"Objections, on a held-out fifth: {flagged[held_out & (labels == 1)].mean():.0%} are found. Flagged too are "
        f"{flagged[held_out & is_written & (labels == 0)].mean():.0%} of the written messages that only look like one, "
        f"and {flagged[held_out & ~is_written].mean():.1%} of the corpora's."
    )
    save_file(
        {"hashes": hashes, "weights": fit_logistic(features, labels, PENALTY)[:, None].astype(np.float32)}, output
    )
