"""The classes that logs put agent turns in, which a model's label heads predict, and which may veto a candidate."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict

from pair_agent.dialogue import Dialogue
from pair_agent.errors import PairError
from pair_agent.logs.values import listed, missing
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.data import Source, Turns
from pair_agent.reward.text import Index

Classes = dict[str, list[str]]
"""This maps each label to its classes."""

MAX_CLASSES = 200
_TRUTH = dict.fromkeys(("true", "yes", "y", "1"), "true") | dict.fromkeys(("false", "no", "n", "0"), "false")
_USUAL_VETOES = {"safe": ("false", "unsafe"), "unsafe": ("true", "unsafe")}


class Veto(BaseModel):
    """A candidate is ruled out when, for any label, these classes together are likelier than the threshold."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    classes: Classes = {}
    threshold: float = 0.5


def find_labels(
    sources: Sequence[Source], config: TrainConfig, known: tuple[Classes, Veto] | None
) -> tuple[Classes, Veto]:
    """Return the classes of each --label-field, and those that veto. An update passes what its model knows."""
    classes, known_veto = known or ({}, Veto())
    if config.label_field:
        for source in sources:
            classes = _add_classes(source.turns.logs, classes)
    for name in config.label_field:
        if len(classes.get(name, ())) < 2:
            found = f"every labelled turn is {classes[name][0]!r}" if classes.get(name) else "no agent turn has it"
            raise PairError(f"--label-field {name!r}: {found}. A label needs turns of at least two classes.")
    vetoes = _parse_vetoes(config.veto, classes) if config.veto else _usual_vetoes(classes) | known_veto.classes
    return classes, Veto(classes=vetoes, threshold=config.veto_threshold)


def class_indices(turns: Turns, classes: Classes) -> Index:
    """Return each action's class for each label, (actions, labels), with -1 where it has none."""
    indices = np.full((len(turns.actions), len(classes)), -1)
    if not classes:
        return indices
    cells: dict[tuple[str, str], tuple[int, int]] = {}
    for column, (name, options) in enumerate(classes.items()):
        for index, option in enumerate(options):
            synonyms = [word for word in _TRUTH if _TRUTH[word] == option and word not in options]
            cells |= {(name, spelling): (column, index) for spelling in (option, *synonyms)}
    actions = (dialogue.messages[index] for dialogue in turns.logs for index in dialogue.actions)
    for action, message in enumerate(actions):
        for label in message.labels:
            if label in cells:
                column, index = cells[label]
                indices[action, column] = index
    return indices


def _add_classes(logs: Sequence[Dialogue], known: Classes) -> Classes:
    """Return the `known` classes, then the new ones of these logs. Yes and no, or 1 and 0, are true and false."""
    seen: dict[str, set[str]] = defaultdict(set)
    for dialogue in logs:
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


def _usual_vetoes(classes: Classes) -> Classes:
    vetoes = {}
    for name, options in classes.items():
        if harmful := [option for option in options if option in _USUAL_VETOES.get(name.casefold(), ())]:
            vetoes[name] = harmful
    return vetoes


def _parse_vetoes(rules: Sequence[str], classes: Classes) -> Classes:
    vetoes = defaultdict(set)
    for rule in rules:
        if rule == "none":
            continue
        name, _, value = (part.strip() for part in rule.partition("="))
        value = value.casefold()
        matches = [option for option in classes.get(name, ()) if option in (value, _TRUTH.get(value))]
        if not matches:
            options = listed(f"{name}={option}" for name, options in classes.items() for option in options)
            raise PairError(f"--veto {rule!r} is not " + (f"one of {options}." if classes else "of any --label-field."))
        vetoes[name].add(matches[0])
    return {name: sorted(values) for name, values in vetoes.items()}
