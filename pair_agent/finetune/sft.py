"""`pair sft`: imitate the agent turns of a log, with TRL's `SFTTrainer`."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from pair_agent.errors import PairError
from pair_agent.files import atomic
from pair_agent.finetune import folders
from pair_agent.finetune.config import TINY, SftConfig
from pair_agent.finetune.examples import examples, worth_imitating
from pair_agent.finetune.policy import Policy
from pair_agent.finetune.processes import pass_size, team, trainer_arguments
from pair_agent.finetune.tiny import tiny_policy
from pair_agent.finetune.tiny_trainer import TinyTrainer
from pair_agent.logs.corpus import Logs
from pair_agent.logs.load import load_logs
from pair_agent.logs.options import LogOptions
from pair_agent.progress import progress, say

_VALIDATION_DIALOGUES, _VALIDATIONS = 128, 8
_EARLIER_WEIGHTS = ("adapter_config.json", "adapter_model.safetensors", "config.json", "model*.safetensors*")


class SftSummary(NamedTuple):
    dialogues: int
    parameters: int
    """How many were trained."""
    validation_losses: list[float]
    """Nats for each agent token of held-out dialogues: before training, and at even intervals."""

    def describe(self) -> str:
        text, losses = (
            f"Trained {self.parameters:,} parameters on {self.dialogues:,} dialogues.",
            self.validation_losses,
        )
        if not losses:
            return f"{text} They were too few to hold any out."
        return f"{text} The loss on held-out agent turns went from {losses[0]:.3f} to {min(losses):.3f}."


def sft(sources: Any, output: str | Path, config: SftConfig | None = None) -> SftSummary:
    """Train on anything that `load_logs` reads, and write a model or an adapter to the folder `output`."""
    config, output = config or SftConfig(), Path(output).expanduser()
    team().check_all_can_read(sources)
    team().run_on_main(lambda: folders.check_free(output, config, "min_outcome", [config.model]))
    with atomic(output) if team().is_main_process else nullcontext() as draft:
        logs = sources if isinstance(sources, Logs) else read_aloud(sources, config)
        policy, summary = _learn(logs, config, draft or output)
        if draft:
            policy.save(draft)
            config.save(draft / folders.SETTINGS)
            folders.save_summary(summary, draft)
            folders.remove(output, _EARLIER_WEIGHTS)  # or an adapter and a full model would share the folder
    return team().run_on_main(lambda: summary)  # once the folder is in place


def read_aloud(sources: Any, options: LogOptions) -> Logs:
    """Read logs, and tell the user what the reading had to note."""
    logs = load_logs(sources, options)
    for note in logs.notes:
        say(note)
    return logs


def _learn(logs: Logs, config: SftConfig, scratch: Path) -> tuple[Policy, SftSummary]:
    size = pass_size(config.step_dialogues, "--step-dialogues", config)
    wanted = worth_imitating(logs.outcomes, config)
    training, held_out = (np.flatnonzero(wanted & (logs.splits == split)) for split in ("train", "validation"))
    if not len(training):
        raise PairError("No training dialogue is successful. Lower --min-outcome, or pass --dialogues all.")
    if config.model == TINY:
        policy = tiny_policy((logs[index] for index in np.flatnonzero(logs.splits == "train").tolist()), config)
    else:
        policy = Policy.load(config.model, config)

    def dataset(indices: Any) -> datasets.Dataset:
        rows = [row for index in indices for row in examples(logs[index], policy.chat, policy.max_tokens)]
        return datasets.Dataset.from_list([row | {"length": len(row["labels"])} for row in rows])

    rows = dataset(training)
    steps = math.ceil(config.epochs * len(rows) / config.step_dialogues)
    usual_rate = 1.5e-3 if config.model == TINY else 3e-4 if policy.lora else 2e-5
    arguments = SFTConfig(
        **trainer_arguments(config, scratch),
        max_steps=steps,
        per_device_train_batch_size=size,
        per_device_eval_batch_size=size,
        train_sampling_strategy="group_by_length",
        learning_rate=config.learning_rate or usual_rate,
        warmup_steps=steps // 20,
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs={"num_decay_steps": steps // 2, "decay_type": "linear"},
        adam_beta2=0.98,
        eval_strategy="steps" if len(held_out) else "no",
        eval_steps=math.ceil(steps / _VALIDATIONS),
        eval_on_start=len(held_out) > 0,
        logging_strategy="no",
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    with progress("Imitating", steps) as advance:
        best = _KeepBest(policy, advance)
        trainer = (TinyTrainer if config.model == TINY else SFTTrainer)(
            policy.model,
            arguments,
            train_dataset=rows,
            eval_dataset=dataset(held_out[:_VALIDATION_DIALOGUES]) if len(held_out) else None,
            processing_class=policy.chat.tokenizer,
            callbacks=[best],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    if best.weights:
        policy.load_state_dict(best.weights)
    return policy, SftSummary(len(training), sum(weight.numel() for weight in policy.trainable.values()), best.losses)


class _KeepBest(TrainerCallback):
    def __init__(self, policy: Policy, advance: Callable[..., None]) -> None:
        self.policy, self.advance = policy, advance
        self.losses: list[float] = []
        self.weights: dict[str, Any] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.advance()

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        loss = given["metrics"]["eval_loss"]
        if loss < min(self.losses, default=math.inf):
            self.weights = self.policy.state_dict()
        self.losses.append(loss)
        say(f"Step {state.global_step:,} of {state.max_steps:,}: validation loss {loss:.4f}")
