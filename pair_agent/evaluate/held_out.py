"""Which dialogues are fit to judge a model by."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pair_agent.errors import PairError
from pair_agent.evaluate.config import EvalConfig
from pair_agent.logs.corpus import Logs
from pair_agent.logs.load import load_logs
from pair_agent.logs.options import DEFAULTS
from pair_agent.progress import say
from pair_agent.reward.seen import Seen, training_settings
from pair_agent.reward.text import Mask

_INHERITED = ("_field", "_role", "outcome_map", "_share")
"""Endings of the settings that say what logs mean. The others describe one file."""


@dataclass(frozen=True)
class HeldOut:
    """Each array has an entry for each dialogue, and only one of them is true of it."""

    new: Mask
    trained_on: Mask
    related: Mask
    """Tied by a group or an id to one that was trained on."""
    unrecorded: Mask
    """Possibly trained on, by a model that kept no record."""

    @classmethod
    def of(cls, logs: Logs, model: Path, config: EvalConfig) -> "HeldOut":
        seen = Seen.load(model)
        out = trained_on = seen.dialogues(logs)
        if not config.keep_seen_groups:
            out = np.isin(logs.clusters, logs.clusters[trained_on | seen.groups(logs)])
        unrecorded = seen.unrecorded(logs) & ~out & (not config.all_new)
        return cls(~out & ~unrecorded, trained_on, out & ~trained_on, unrecorded)


def read_for(model: Path, sources: Any, config: EvalConfig) -> Logs:
    """Read logs as the model's were read, except where `config` says otherwise."""
    if isinstance(sources, Logs):
        return sources
    inherited = {
        name: value
        for name, value in (training_settings(model) if config.inherit else {}).items()
        if name.endswith(_INHERITED)
        and name != "label_field"
        and name not in config.model_fields_set
        and value != getattr(DEFAULTS, name, value)
    }
    if not config.outcome_file:
        inherited.pop("outcome_id_field", None)
    flags = ", ".join(f"--{name.replace('_', '-')}" for name in inherited)
    if inherited:
        say(f"Reading with the model's {flags}.")
    try:
        logs = load_logs(sources, type(config)(**dict(config) | inherited))
    except PairError as error:
        if inherited:
            raise PairError(f"{error} If the model's {flags} do not suit these logs, pass --no-inherit.") from None
        raise
    for note in logs.notes:
        say(note)
    return logs
