"""A run's folder: training into it, resuming it, and loading its policy."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from pair_agent.errors import PairError
from pair_agent.files import atomic
from pair_agent.grid.config import GridConfig
from pair_agent.grid.plots import plot
from pair_agent.grid.policy import Policy
from pair_agent.grid.trainer import Trainer
from pair_agent.progress import console, progress
from pair_agent.rl import store

POLICY, CHECKPOINT = "policy.safetensors", "checkpoint.safetensors"
SETTINGS, METRICS, PLOT, _LOCK = "settings.yaml", "metrics.jsonl", "training.png", ".lock"
_MAY_CHANGE = ("steps", "checkpoint_seconds")


def train(config: GridConfig, folder: Path, *, resume: bool = False, overwrite: bool = False) -> Trainer:
    """Train into `folder`. To `resume`, give no settings, or the run's own; `steps` may be raised to train on."""
    if resume and overwrite:
        raise PairError("Choose one of --resume and --overwrite.")
    with one_thread():
        if resume and (folder / CHECKPOINT).exists():
            with _locked(folder):
                return _run(*_restore(config, folder), folder)
        _check_free(folder, overwrite)
        if resume:
            console.print(f"{folder} has no checkpoint, so this run starts from the beginning.")
        trainer = Trainer(config)  # before anything is replaced, as settings can still fail here
        with _locked(folder):
            _checkpoint(trainer, folder, 0)
            return _run(trainer, 0, folder)


def load_policy(folder: Path) -> tuple[Policy, GridConfig]:
    """The policy of a run, finished or not, and the settings that it was trained with."""
    if not (folder / POLICY).is_file():
        raise PairError(f"{folder} holds no {POLICY}. Make one with `pair grid train -o {folder}`.")
    saved = store.load(folder / POLICY)
    with _fitting(folder / POLICY):
        config = GridConfig(**saved["config"])
        policy = Policy(config, saved["features"], saved["actions"], torch.Generator())
        policy.load_state_dict(saved["weights"])
        if saved["steps"] < config.steps:
            console.print(f"Note: this run has done only {saved['steps']:,} of its {config.steps:,} steps.")
    return policy, config


@contextmanager
def one_thread() -> Iterator[None]:
    """Networks this small gain nothing from threads, and results must not depend on how many cores there are."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _run(trainer: Trainer, logged_bytes: int, folder: Path) -> Trainer:
    config = trainer.config
    (folder / PLOT).unlink(missing_ok=True)
    with atomic(folder / SETTINGS) as draft:
        config.save(draft)
    with (folder / METRICS).open("ab") as log, progress("Training", config.steps) as advance:
        log.truncate(min(logged_bytes, log.tell()))  # what was logged after the checkpoint is about to happen again
        log.seek(0, 2)
        advance(trainer.steps)
        saved_at = time.monotonic()
        while not trainer.finished:
            before = trainer.steps
            metrics = trainer.step()
            log.write(json.dumps(metrics).encode() + b"\n")
            log.flush()
            advance(min(trainer.steps, config.steps) - before, _status(trainer, metrics))
            _announce(trainer, metrics)
            if trainer.finished or time.monotonic() - saved_at >= config.checkpoint_seconds:
                _checkpoint(trainer, folder, log.tell())
                saved_at = time.monotonic()
    _save_policy(trainer, folder)  # again, for a run that was killed between its last two files
    plot([json.loads(line) for line in (folder / METRICS).read_bytes().splitlines()], folder / PLOT)
    return trainer


def _status(trainer: Trainer, metrics: dict[str, Any]) -> str:
    shown = ("return", "length") if trainer.config.env else ("level", "success", "length")
    return ", ".join(f"{name} {metrics[name]:.3g}" for name in shown if name in metrics)


def _announce(trainer: Trainer, metrics: dict[str, Any]) -> None:
    """Print what should outlast the progress bar; and, where there is no bar, every tenth of the way."""
    config, level, at = trainer.config, trainer.curriculum.level, f"Step {trainer.steps:,}:"
    if metrics.get("dropped"):
        drops = ", ".join(f"level {each} fell to {metrics['suite'][str(each)]:.2f}" for each in metrics["dropped"])
        advice = " --replay would protect it." if metrics["regression"] == "accepted" and not config.replay else ""
        console.print(f"{at} {drops}: {metrics['regression']}.{advice}")
    if level != metrics["level"]:
        console.print(f"{at} on to level {level} ({trainer.levels[level]})")
    tenth = max(config.steps // 10, 1)
    if not console.is_terminal and trainer.steps % tenth < config.num_envs * config.rollout_steps:
        console.print(f"{at} {_status(trainer, metrics) or 'no episode has ended yet'}")


def _checkpoint(trainer: Trainer, folder: Path, logged_bytes: int) -> None:
    config = trainer.config.model_dump(mode="json")
    store.save(folder / CHECKPOINT, {"config": config, "trainer": trainer.state_dict(), "logged_bytes": logged_bytes})
    _save_policy(trainer, folder)


def _save_policy(trainer: Trainer, folder: Path) -> None:
    policy = trainer.policy
    about = {"config": trainer.config.model_dump(mode="json"), "features": policy.features, "actions": policy.actions}
    store.save(folder / POLICY, about | {"steps": trainer.steps, "weights": policy.state_dict()})


def _restore(asked: GridConfig, folder: Path) -> tuple[Trainer, int]:
    saved = store.load(folder / CHECKPOINT)
    with _fitting(folder / CHECKPOINT):
        settings = saved["config"]
        given = asked.model_dump(mode="json", exclude_unset=True)
        for name, value in given.items():
            if name not in _MAY_CHANGE and value != settings[name]:
                flag = name.replace("_", "-")
                raise PairError(f"The run in {folder} has --{flag} {settings[name]}, so cannot resume with {value}.")
        if given.get("steps", settings["steps"]) < settings["steps"]:
            raise PairError(f"The run in {folder} has --steps {settings['steps']}, which can be raised but not cut.")
        trainer = Trainer(GridConfig(**settings | given))
        trainer.load_state_dict(saved["trainer"])
        console.print(f"Resuming at step {trainer.steps:,} of {trainer.config.steps:,}.")
        return trainer, saved["logged_bytes"]


def _check_free(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise PairError(f"{folder} is a file. Give -o a folder.")
    if (folder / CHECKPOINT).exists():
        if not overwrite:
            raise PairError(
                f"{folder} already holds a run. Add --resume to go on with it, or --overwrite to replace it."
            )
    elif (folder / POLICY).exists():
        if not overwrite:
            raise PairError(f"{folder} holds a policy, but no {CHECKPOINT} to resume from. --overwrite replaces it.")
    elif taken := [name for name in (SETTINGS, METRICS, PLOT) if (folder / name).exists()]:
        raise PairError(f"{folder} holds a {taken[0]} that is not from a GridWorld run. Choose another folder.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK, blocking=False):
            yield
    except Timeout:
        raise PairError(f"Another process is training in {folder}.") from None


@contextmanager
def _fitting(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, RuntimeError) as error:
        raise PairError(f"{path} does not hold what its name says: {error}") from None
