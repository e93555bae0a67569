"""`pair ppo`: a run's folder, from its settings to its summary, and resuming it."""

from contextlib import ExitStack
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
from pair_agent.finetune.processes import team
from pair_agent.finetune.report import PpoSummary, announce, summarise
from pair_agent.finetune.stages import LOGS, PAIR, SFT, Stages
from pair_agent.finetune.trainer import PpoTrainer
from pair_agent.progress import progress, say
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
    if resume := resume and team().run_on_main(lambda: folders.holds(folder, _OWN_SETTING)):
        config = team().run_on_main(lambda: _resumed(config, folder))
    else:
        inputs = [config.model, *config.logs, *filter(None, [config.pair])]
        team().run_on_main(lambda: folders.check_free(folder, config, _OWN_SETTING, inputs, "--resume or "))
    stages = Stages(config, folder)

    with ExitStack() as stack:
        team().run_on_main(lambda: _claim(folder, config, _RESULTS if resume else _OWN_FILES, stack))
        learner = stages.learner()
        if (folder / CHECKPOINT).exists():
            learner.load_state_dict(store.load(folder / CHECKPOINT))
            say(f"Resuming after iteration {learner.iteration:,} of {config.iterations:,}.")
        _train(learner, folder)
        summary = summarise(learner)
        team().run_on_main(lambda: _finish(learner, summary, folder))
    return summary


def _claim(folder: Path, config: PpoConfig, outdated: tuple[str, ...], stack: ExitStack) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(folder / ".lock", blocking=False))
    except Timeout:
        raise PairError(f"Another process is training in {folder}.") from None
    folders.remove(folder, outdated)
    with atomic(folder / SETTINGS) as draft:
        config.save(draft)


def _train(learner: Learner, folder: Path) -> None:
    def record(row: dict[str, Any]) -> None:
        advance(row["iteration"] > 0)
        announce(row)
        if "held_out" in row:
            store.save(folder / CHECKPOINT, learner.state_dict())
            if learner.best is row:
                _save_policy(learner, folder)
            if learner.judge:
                learner.judge.remove_stale()
        _save_metrics(learner, folder)

    with progress("PPO", learner.config.iterations) as advance:
        advance(max(learner.iteration, 0))
        learner.on_row = lambda row: team().run_on_main(lambda: record(row))
        if not learner.history:
            learner.conclude({})
        if learner.iteration < learner.config.iterations:
            PpoTrainer(learner, folder).train()


def _finish(learner: Learner, summary: PpoSummary, folder: Path) -> None:
    """The policy and metrics are saved again, for a run that was killed just after its last checkpoint."""
    _save_policy(learner, folder)
    _save_metrics(learner, folder)
    plot(learner.history, folder / PLOT)
    folders.save_summary(summary, folder)


def _save_metrics(learner: Learner, folder: Path) -> None:
    with lines_to(folder / METRICS) as file:
        file.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in learner.history)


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
