"""`pair build`, `pair train` and `pair rerank`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from pair_agent.cli.options import LOG_SETTINGS, Overwrite, Sources, with_config
from pair_agent.files import all_records, check_replaceable
from pair_agent.reward.config import BuildConfig, TrainConfig

PIPE = Path("-")


@with_config("expert", "estimator", "encoder", "seed", *LOG_SETTINGS)
def build(
    logs: Sources,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .jsonl, .jsonl.gz or .parquet file.")],
    config: BuildConfig,
    overwrite: Overwrite = False,
) -> None:
    from pair_agent.logs.sources import check_not_a_source
    from pair_agent.reward.triples import build_triples, check_name

    check_name(output)
    check_not_a_source(output, logs, config)
    check_replaceable(output, "triples from `pair build`", _is_built, overwrite)
    triples = build_triples(logs, config)
    triples.write(output)
    triples.config.save_beside(output)
    typer.echo(f"Wrote {len(triples):,} triples to {output}.", err=True)


@with_config(
    "expert", "ratings", "start_from", "encoder", "max_minutes", "device", "resume", "overwrite", *LOG_SETTINGS
)
def train(
    logs: Sources,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the model.")],
    config: TrainConfig,
) -> None:
    from pair_agent.evaluate.report import short_report
    from pair_agent.processes import Processes
    from pair_agent.reward.train import train_with

    processes = Processes.from_launcher(config.device)
    summary, read, resolved = train_with(processes, logs, output, config)
    if processes.is_main_process:
        typer.echo(summary.describe())
        typer.echo(f"Saved the model in {output}. For the full report, run: pair eval {output} LOGS -o REPORT")
        # Without cached vectors, a CPU would take longer to judge the model than it took to train it.
        if not resolved.needs_tokens or (processes.device.type != "cpu" and not config.max_minutes):
            typer.echo(f"\n{short_report(output, read, config)}")


def rerank(
    model: Annotated[str, typer.Argument(help="A folder that `pair train` wrote, or its name on the Hub.")],
    rows: Annotated[str, typer.Argument(help='JSON Lines with "messages" and "candidates", or - for standard input.')],
    output: Annotated[Path, typer.Option("--output", "-o", help="A JSON Lines file, or - for standard output.")] = PIPE,
    details: Annotated[bool, typer.Option("--details", help="Add each advantage, fit and uncertainty.")] = False,
    resume: Annotated[bool, typer.Option(help="Use the scores of an interrupted job with the same output.")] = True,
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU, if any.")] = None,
    overwrite: Overwrite = False,
) -> None:
    from pair_agent.processes import Processes
    from pair_agent.progress import say
    from pair_agent.rerank.jobs import CACHE_MEGABYTES, rerank_file
    from pair_agent.rerank.reranker import Reranker

    if output.expanduser().resolve() != Path(rows).expanduser().resolve():  # in place, every field is kept
        check_replaceable(output, "reranked rows", _is_reranked, overwrite)
    # oneDNN keeps a compiled kernel for each of 1,024 shapes, and a long file meets new ones all the time.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    processes = Processes.from_launcher(device)
    reranker = Reranker.load(model, str(processes.device), CACHE_MEGABYTES)
    count = rerank_file(reranker, rows, output, details, processes, resume)
    say(f"Reranked {count:,} rows.")


def _is_built(path: Path) -> bool:
    columns = {"dialogue_id", "turn", "split", "prefix", "action", "advantage"}
    if path.suffix.lower() == ".parquet":
        from pyarrow.parquet import read_schema

        return columns <= set(read_schema(path).names)
    return all_records(path, lambda row: columns <= row.keys())


def _is_reranked(path: Path) -> bool:
    return all_records(path, lambda row: {"candidates", "scores", "best"} <= row.keys())
