"""`pair sft` and `pair ppo`."""

from pathlib import Path
from typing import Annotated

import typer

from pair_agent.cli.options import LOG_SETTINGS, Sources, with_config
from pair_agent.finetune.config import PpoConfig, SftConfig


@with_config("model", "dialogues", "epochs", "learning_rate", "lora_rank", "bf16", "overwrite", *LOG_SETTINGS)
def sft(
    logs: Sources,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the model or adapter.")],
    config: SftConfig,
) -> None:
    from pair_agent.finetune.processes import get_processes
    from pair_agent.finetune.sft import sft

    summary = sft(logs, output, config)
    if get_processes().is_main_process:
        typer.echo(f"{summary.describe()}\nSaved in {output}. Next: pair ppo --model {output} --pair MODEL -o DIR")


@with_config(
    "model",
    "env",
    "pair",
    "logs",
    "episodes",
    "pair_weight",
    "learning_rate",
    "kl_weight",
    "lora_rank",
    "keep",
    "overwrite",
)
def ppo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the policy, metrics and plot.")],
    config: PpoConfig,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the folder's last checkpoint.")] = False,
) -> None:
    from pair_agent.finetune.processes import get_processes
    from pair_agent.finetune.run import PLOT, POLICY, ppo

    summary = ppo(output, config, resume)
    if get_processes().is_main_process:
        typer.echo(f"{summary.describe()}\nThe policy is in {output / POLICY}. See {output / PLOT}.")
