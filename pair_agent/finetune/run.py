"""`pair ppo`: a run's folder, from its settings to its summary, and resuming it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock, Timeout

from pair_agent.errors import PairError
from pair_agent.files import atomic, lines_to
from pair_agent.finetune import folders
from pair_agent.finetune.config import PpoConfig
from pair_agent.finetune.folders import SETTINGS, SUMMARY
from pair_agent.finetune.judge import REFRESHED
from pair_agent.finetune.learner import Learner
from pair_agent.finetune.plots import plot
from pair_agent.finetune.processes import say_once, world
from pair_agent.finetune.report import PpoSummary, announce, summarise
from pair_agent.finetune.stages import LOGS, PAIR, SFT, Stages
from pair_agent.finetune.trainer import PpoTrainer
from pair_agent.progress import progress
from pair_agent.rl import store

POLICY, CHECKPOINT, METRICS, PLOT = "policy", "checkpoint.safetensors", "metrics.jsonl", "training.png"
_RESULTS = (SUMMARY, PLOT)
_OWN_FILES = (CHECKPOINT, POLICY, METRICS, *_RESULTS, LOGS, PAIR, SFT, f"{REFRESHED}*")
_OWN_SETTING = "pair_weight"


def ppo(output: str | Path, config: PpoConfig, resume: bool = False) -> PpoSummary:
    """Train into the folder `output`. To `resume`, give no settings, or the run's own; `episodes` may be raised."""
    folder = Path(output).expanduser()
    if resume and config.overwrite:
        raise PairError("Choose one of --resume and --overwrite.")
    if resume := resume and folders.holds(folder, _OWN_SETTING):
        config = _resumed(config, folder)
    else:
        inputs = [config.model, *config.logs, *filter(None, [config.pair])]
        folders.check_free(folder, config, _OWN_SETTING, inputs, "--resume or ")
    stages = Stages(config, folder)
    world().wait_for_everyone()

    with _locked(folder) if world().is_main_process else nullcontext():
        if world().is_main_process:
            folders.remove(folder, _RESULTS if resume else _OWN_FILES)
            with atomic(folder / SETTINGS) as draft:
                config.save(draft)
        world().wait_for_everyone()
        learner = stages.learner()
        if (folder / CHECKPOINT).exists():
            learner.load_state_dict(store.load(folder / CHECKPOINT))
            say_once(f"Resuming after iteration {learner.iteration:,} of {config.iterations:,}.")
        _train(learner, folder)
        summary = summarise(learner)
        if world().is_main_process:
            _save_policy(learner, folder)  # again, for a run that was killed between its last two files
            plot(learner.history, folder / PLOT)
            with atomic(folder / SUMMARY) as draft:
                draft.write_bytes(orjson.dumps(summary._asdict(), option=orjson.OPT_INDENT_2))
    world().wait_for_everyone()
    return summary


def _train(learner: Learner, folder: Path) -> None:
    def record(row: dict[str, Any]) -> None:
        advance(row["iteration"] > 0)
        announce(row)
        with lines_to(folder / METRICS) as file:
            file.writelines(orjson.dumps(each, option=orjson.OPT_APPEND_NEWLINE) for each in learner.history)
        if "held_out" in row:
            store.save(folder / CHECKPOINT, learner.state_dict())
            if learner.best is row:
                _save_policy(learner, folder)
            if learner.judge:
                learner.judge.remove_stale()

    world().wait_for_everyone()  # all have read the checkpoint, or seen that there is none
    with progress("PPO", learner.config.iterations) as advance:
        advance(max(learner.iteration, 0))
        if world().is_main_process:
            learner.on_row = record
        if not learner.history:
            learner.conclude({})
        if learner.iteration < learner.config.iterations:
            PpoTrainer(learner, folder).train()


def _save_policy(learner: Learner, folder: Path) -> None:
    with learner.policy.using(learner.best_weights), atomic(folder / POLICY) as draft:
        learner.policy.save(draft)


def _resumed(asked: PpoConfig, folder: Path) -> PpoConfig:
    settings = PpoConfig.load(folder / SETTINGS).model_dump(mode="json")
    given = asked.model_dump(mode="json", exclude_unset=True)
    for name, value in given.items():
        if value != settings[name] and not (name == "episodes" and value > settings[name]):
            flag = name.replace("_", "-")
            raise PairError(f"The run in {folder} has --{flag} {settings[name]}, so cannot resume with {value}.")
    return PpoConfig(**settings | given)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", blocking=False):
            yield
    except Timeout:
        raise PairError(f"Another process is training in {folder}.") from None
