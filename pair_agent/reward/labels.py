"""Auxiliary heads, which predict the classes that the logs put agent turns in, and may veto a candidate."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pair_agent.dialogue import Dialogue
from pair_agent.errors import PairError
from pair_agent.logs.values import listed, missing
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.encoded import Turns
from pair_agent.reward.networks.base import Design, Output
from pair_agent.reward.texts import Index

Classes = dict[str, list[str]]
"""For each label, its classes."""

MAX_CLASSES = 200
_TRUTH = dict.fromkeys(("true", "yes", "y", "1"), "true") | dict.fromkeys(("false", "no", "n", "0"), "false")
_USUAL_VETOES = {"safe": ("false", "unsafe"), "unsafe": ("true", "unsafe")}


class LabelHeads(nn.ModuleList):
    def __init__(self, design: Design, dropout: float) -> None:
        super().__init__(
            nn.Sequential(nn.Linear(2 * design.width, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, len(classes)))
            for classes in design.labels.values()
        )

    def forward(self, output: Output) -> list[Tensor]:
        """For each label, logits: (P, K, classes)."""
        return [head(torch.cat([output.prefixes.expand_as(output.actions), output.actions], -1)) for head in self]


def find_classes(logs: Sequence[Dialogue], names: Sequence[str], known: Classes) -> Classes:
    """The `known` classes, followed by the new ones of these logs. Yes and no, or 1 and 0, are true and false."""
    seen: dict[str, set[str]] = defaultdict(set)
    for dialogue in logs if names else ():
        for index in dialogue.actions:
            for name, value in dialogue.messages[index].labels:
                seen[name].add(value)
    classes = dict(known)
    for name, found in sorted(seen.items()):
        old = known.get(name, [])
        given = {value for value in found if not missing(value)}  # "none" is a class only among other names
        values = {_TRUTH[value] for value in given} if _TRUTH.keys() >= {*given, *old} else found
        classes[name] = old + sorted(values - {*old})
        if len(classes[name]) > MAX_CLASSES:
            raise PairError(
                f"--label-field {name!r} has {len(classes[name]):,} classes, and the limit is {MAX_CLASSES}."
            )
    return classes


def class_indices(turns: Turns, classes: Classes) -> Index:
    """(actions, labels) -1 where a turn has no such label."""
    indices = np.full((len(turns.actions), len(classes)), -1)
    cells = {
        (name, spelling): (column, index)
        for column, (name, options) in enumerate(classes.items())
        for index, option in enumerate(options)
        for spelling in (option, *(word for word in _TRUTH if _TRUTH[word] == option and word not in options))
    }
    messages = (dialogue.messages[index] for dialogue in (turns.logs if classes else ()) for index in dialogue.actions)
    for action, message in enumerate(messages):
        for column, index in (cells[label] for label in message.labels if label in cells):
            indices[action, column] = index
    return indices


def find_vetoes(classes: Classes, config: TrainConfig, known: Classes) -> Classes:
    """The classes that rule a candidate out. It also checks that each label can be learned."""
    for name in config.label_field:
        if len(classes.get(name, ())) < 2:
            found = f"every labelled turn is {classes[name][0]!r}" if classes.get(name) else "no agent turn has it"
            raise PairError(f"--label-field {name!r}: {found}. A label needs turns of at least two classes.")
    if not config.veto:
        usual = {name: [c for c in classes[name] if c in _USUAL_VETOES.get(name.casefold(), ())] for name in classes}
        return {name: values for name, values in usual.items() if values} | known
    vetoes = defaultdict(list)
    for rule in (rule for rule in config.veto if rule != "none"):
        name, _, value = (part.strip() for part in rule.partition("="))
        value = value.casefold()
        if not (matches := [option for option in classes.get(name, ()) if option in (value, _TRUTH.get(value))]):
            options = listed(f"{name}={option}" for name, options in classes.items() for option in options)
            raise PairError(f"--veto {rule!r} is not " + (f"one of {options}." if classes else "of any --label-field."))
        vetoes[name].append(matches[0])
    return {name: sorted(set(values)) for name, values in vetoes.items()}
