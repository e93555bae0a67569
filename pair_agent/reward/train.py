"""`pair train`: from logs or triples to a model folder."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_64

from pair_agent.logs.corpus import Logs
from pair_agent.processes import Processes
from pair_agent.progress import say
from pair_agent.reward.advantages import step_rewards
from pair_agent.reward.config import TrainConfig
from pair_agent.reward.encoded import Turns
from pair_agent.reward.folder import MANIFEST, save_model
from pair_agent.reward.ratings import read_ratings
from pair_agent.reward.seen import save_seen
from pair_agent.reward.training.course import Purpose, Source
from pair_agent.reward.training.importance import save_importance
from pair_agent.reward.training.learn import Learned, learn
from pair_agent.reward.training.metrics import tracker_classes
from pair_agent.reward.training.summary import CARD, Summary, is_card, model_card, read_summary, write_summary
from pair_agent.reward.training.update import Base
from pair_agent.reward.training.workspace import Workspace, check_free, claimed
from pair_agent.reward.triples import read_turns
from pair_agent.reward.values import FOLDS

_NO_BEARING = {"overwrite", "resume", "checkpoint_seconds", "tracker", "description", "cache_dir", "skipped_file"}
"""Settings that do not change what is learned, and so may change when a run is resumed."""


def train(sources: Any, output: str | Path, config: TrainConfig | None = None, alone: bool = False) -> Summary:
    """Train on anything that `load_logs` reads, and write the model to the folder `output`.

    Under `accelerate launch` every process must call it, unless `alone` has one of them train by itself.
    """
    config = config or TrainConfig()
    processes = Processes.single(config.device) if alone else Processes.from_launcher(config.device)
    return train_with(processes, sources, Path(output).expanduser(), config)[0]


def train_with(processes: Processes, sources: Any, output: Path, config: TrainConfig) -> tuple[Summary, Logs]:
    """As `train`, and also returns the logs that it read."""
    started = time.monotonic()
    processes.check_all_can_read(sources)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([processes.device] if processes.device.type == "cuda" else []))
        processes.run_on_main(lambda: stack.enter_context(claimed(output)))  # first, so that a bad output fails at once
        processes.run_on_main(lambda: check_free(output, config.overwrite or config.resume))
        tracker_classes(config.tracker)
        ratings = read_ratings(config.ratings)
        base = Base.load(config.start_from, config) if config.start_from else None
        wanted: dict[Purpose, Any] = {"main": sources, "expert": config.expert_logs, "replay": config.replay}
        read = [_read(purpose, given, config) for purpose, given in wanted.items() if purpose == "main" or given]
        workspace = Workspace(output, _run_name(read, ratings, config, processes), base.digest if base else "")
        if config.resume and (summary := processes.run_on_main(lambda: _finished(workspace, config))):
            say("This run has already finished.")
            return summary, read[0].turns.logs

        learned = learn(read, base, config, processes, workspace, started)
        names = [learned.summary.trained_on, config.description or _names(sources)]
        summary = learned.summary._replace(trained_on="; then ".join(dict.fromkeys(filter(None, names))))

        def write(folder: Path) -> None:
            _write(replace(learned, summary=summary), folder, workspace, config)
            save_seen(folder, [source.turns.logs for source in read], base.folder if base else None)

        processes.run_on_main(lambda: workspace.publish(write))
    return summary, read[0].turns.logs


def _read(purpose: Purpose, sources: Any, config: TrainConfig) -> Source:
    if purpose != "main":
        say(f"The {purpose} logs:")
        of_outcomes = ("outcome_field", "outcome_file", "turn_reward_field") if purpose == "expert" else ()
        config = config.model_copy(update={"expert": True} | dict.fromkeys(of_outcomes))
    turns = _with_validation(read_turns(sources, config))
    return Source(purpose, turns, step_rewards(turns, config))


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


def _run_name(sources: list[Source], ratings: Any, config: TrainConfig, processes: Processes) -> str:
    """A hash of all that decides the model. Two processes make the steps that one does with `accumulate` 2."""
    settings = config.model_dump(mode="json", exclude=_NO_BEARING) | {
        "accumulate": config.accumulate * processes.world_size
    }
    digest = xxh3_64(repr((settings, ratings)).encode())
    for source in sources:
        logs = source.turns.logs
        for array in (logs.digests, logs.clusters, logs.splits.astype("U2"), source.rewards, source.turns.given):
            digest.update(array.tobytes())
        for dialogue in logs if config.label_field else ():
            digest.update(repr([message.labels for message in dialogue.messages]).encode())
    return digest.hexdigest()


def _finished(workspace: Workspace, config: TrainConfig) -> Summary | None:
    """The summary, if the model in the output is this run's own."""
    if (workspace.output / MANIFEST).is_file():
        summary, fields = read_summary(workspace.output)
        if fields.get("run") == workspace.run:
            return summary
    if not workspace.has_checkpoint:  # or else it was begun with permission
        check_free(workspace.output, config.overwrite)
    return None


def _names(sources: Any) -> str:
    given = sources if isinstance(sources, list | tuple) else [sources]
    names = [Path(source).name for source in given[:4] if isinstance(source, str | Path) and str(source) != "-"]
    return ", ".join(filter(None, names[:3])) + (" and more" if names[3:] else "") or "logs without a name"


def _write(learned: Learned, folder: Path, workspace: Workspace, config: TrainConfig) -> None:
    save_model(model := learned.model.cpu(), folder)
    save_importance(learned.importance, folder)
    config.save(folder / "settings.yaml")
    epochs = [row for row in learned.metrics if "training_loss" in row]
    write_summary(learned.summary, folder, run=workspace.run, epochs=epochs)
    if not (workspace.output / CARD).is_file() or is_card(workspace.output / CARD):  # a README of the user's own stays
        card = model_card(learned.summary, model, config.tuning_for(model.design.architecture))
        (folder / CARD).write_text(card, encoding="utf-8", errors="replace")
