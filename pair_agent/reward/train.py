"""`pair train`: from logs or triples to a model folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import torch
from accelerate import Accelerator

from pair_agent.errors import PairError
from pair_agent.files import atomic
from pair_agent.progress import say
from pair_agent.reward.advantages import estimate, step_rewards
from pair_agent.reward.cache import VectorCache
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.encoded import Turns, encode
from pair_agent.reward.language import choose_encoder
from pair_agent.reward.loop import Epoch, fit
from pair_agent.reward.model import MANIFEST, PairModel
from pair_agent.reward.negatives import Negatives
from pair_agent.reward.network import TurnWise
from pair_agent.reward.novelty import Novelty
from pair_agent.reward.sampler import Sampler
from pair_agent.reward.triples import read_turns
from pair_agent.reward.turn_encoder import vocabulary_of
from pair_agent.reward.validation import Validation
from pair_agent.reward.values import FOLDS

_VALIDATION_DIALOGUES, _VALIDATION_BATCH_ACTIONS = 1000, 160
_VOCABULARY_TEXTS = 150_000


class Summary(NamedTuple):
    encoder: str
    training_dialogues: int
    validation_dialogues: int
    selection: float | None
    """How often a held-out logged reply fits better than nine other held-out replies. Chance is 0.1."""
    trust: float | None
    """How much of the advantage held up on held-out dialogues. None for demonstrations."""

    def describe(self) -> str:
        lines = []
        if self.selection is not None:
            lines.append(
                f"Fit: on {self.validation_dialogues:,} held-out dialogues, the logged reply beats nine of their other "
                f"replies {self.selection:.0%} of the time. Chance is 10%."
            )
        if self.trust is None:
            lines.append("Advantage: there were no outcomes to learn it from, so replies are ranked by fit.")
        elif self.trust == 0:
            lines.append(
                "Advantage: held-out dialogues were too few or did not bear it out, so replies are ranked by fit."
            )
        else:
            lines.append(
                f"Advantage: it counts with weight {self.trust:.2f}, as far as it held up on held-out dialogues."
            )
        return "\n".join(lines)


def train(sources: Any, output: str | Path, config: TrainConfig | None = None) -> Summary:
    """Train on anything that `load_logs` reads, and write the model to the folder `output`."""
    config, output = config or TrainConfig(), Path(output).expanduser()
    _check_free(output, config.overwrite)
    with atomic(output) as draft:  # entered first, so that an output that cannot be written fails at once
        model, summary, history = _learn(read_turns(sources, config), config)
        model.to("cpu").save(draft)
        config.save(draft / "settings.yaml")
        report = summary._asdict() | {"epochs": [epoch._asdict() for epoch in history]}
        (draft / "training.json").write_bytes(orjson.dumps(report, option=orjson.OPT_INDENT_2))
        _check_free(output, config.overwrite)
    return summary


def _learn(turns: Turns, config: TrainConfig) -> tuple[PairModel, Summary, list[Epoch]]:
    turns = _with_validation(turns)
    rewards = step_rewards(turns, config)
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    if accelerator.num_processes > 1:
        raise PairError("Training runs in one process. Start it as plain `pair train`.")
    name, encoder = choose_encoder(turns.logs, config)
    negatives, cache = Negatives.of(turns, config.seed), VectorCache(encoder.to(accelerator.device), config.cache_dir)
    encoded = encode(turns, cache, negatives.junk + negatives.swaps)
    advantages = estimate(turns, rewards, lambda: encoded, config)

    torch.manual_seed(config.seed)
    rng = np.random.default_rng(config.seed)
    sample = encoded.table.take(encoded.training_rows(_VOCABULARY_TEXTS, rng))
    hashes, rarities = vocabulary_of(sample)
    network, novelty = TurnWise(encoder.size, len(hashes), config.width, config.dropout), Novelty(encoder.size)
    network.turns.adapt(sample, hashes, rarities)
    novelty.to(accelerator.device).adapt(sample.vectors)
    del sample

    training, held_out = turns.split("train"), turns.split("validation")
    checked = rng.permutation(held_out if len(held_out) else training)
    unlabelled = np.isnan(advantages.targets[turns.action_starts[checked + 1] - 1])
    checked = np.sort(checked[np.argsort(unlabelled, kind="stable")][:_VALIDATION_DIALOGUES])
    # Small logs need small steps, or an epoch would have too few of them.
    size = config.batch_actions or int(np.clip(len(turns.actions) // 300, 48, 128))
    sampler = Sampler(encoded, negatives, training, size, config.seed)
    checker = Sampler(encoded, negatives, checked, _VALIDATION_BATCH_ACTIONS, config.seed)

    def validate(network: TurnWise) -> Validation:
        return Validation.of(network, novelty, checker, advantages.targets)

    network, history = fit(network, sampler, advantages.targets, validate, config, accelerator)
    validation = validate(network)
    calibration = validation.calibration(turns, advantages, held_out=len(held_out) > 0)
    selection = float(validation.selection.mean()) if len(held_out) and len(validation.selection) else None
    summary = Summary(name, len(training), len(held_out), selection, calibration.trust if advantages.scale else None)
    return PairModel(encoder, network, novelty, calibration), summary, history


def _with_validation(turns: Turns) -> Turns:
    """Early stopping and calibration need held-out dialogues, which a file with its own splits may not have."""
    if len(turns.split("validation")):
        return turns
    training = turns.split("train")
    taken = training[turns.logs.clusters[training] // FOLDS % 10 == 0]
    if 0 < len(taken) < len(training):
        splits = turns.logs.splits.astype("U10")
        splits[taken] = "validation"
        say(f"There is no validation split, so {len(taken):,} training dialogues are held out as one.")
        return replace(turns, logs=replace(turns.logs, splits=splits))
    say("There are too few dialogues to hold any out, so there is no early stopping and no advantage.")
    return turns


def _check_free(output: Path, overwrite: bool) -> None:
    if not output.exists() or (output.is_dir() and not any(output.glob("[!.]*"))):
        return
    if not (output / MANIFEST).is_file():
        raise PairError(f"{output} exists and is not a PAIR model. Choose a new or empty folder.")
    if not overwrite:
        raise PairError(f"{output} already holds a model. Choose another folder, or pass --overwrite.")
