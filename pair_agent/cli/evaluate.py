"""`pair eval`, `pair ab`, `pair review` and `pair label`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from pair_agent.cli.options import LOG_SETTINGS, Sources, with_config
from pair_agent.errors import PairError
from pair_agent.evaluate.config import AbConfig, EvalConfig, LabelConfig, ReviewConfig

Model = Annotated[str, typer.Argument(help="A folder that `pair train` wrote, or a Hub name.")]


@with_config("by", "ratings", "max_dialogues", "keep_seen_groups", "device", "overwrite", *LOG_SETTINGS)
def eval(
    model: Model,
    logs: Sources,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for report.html and report.json.")],
    config: EvalConfig,
) -> None:
    from pair_agent.evaluate.report import evaluate

    typer.echo(evaluate(model, logs, output, config).describe())
    typer.echo(f"Wrote {output / 'report.html'} and report.json.", err=True)


@with_config("env", "episodes", "n", "llm", "upstream", "prompt", "baseline_model", "baseline_llm", "seed", "overwrite")
def ab(
    config: AbConfig,
    source: Annotated[
        str | None, typer.Argument(help="The model that reranks for agent B, or a file that `pair serve` recorded.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A folder for ab.html and ab.json.")] = None,
) -> None:
    from pair_agent.evaluate.ab import ab_test

    typer.echo(ab_test(source, output, config).describe())
    if output:
        typer.echo(f"Wrote {output / 'ab.html'} and ab.json.", err=True)


@with_config("pick", "turns", "ratings", "seed", "overwrite", *LOG_SETTINGS)
def review(
    model: Model,
    logs: Sources,
    config: ReviewConfig,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A new sheet: .xlsx or .csv.")] = None,
) -> None:
    if not output and not config.ratings:
        raise PairError("Pass -o SHEET.xlsx to pick turns to rate, or --ratings SHEET.xlsx to read ratings back.")
    from pair_agent.evaluate.held_out import load_logs_for
    from pair_agent.evaluate.review import check_ratings, check_sheet_name, choose_turns, write_sheet
    from pair_agent.logs.ratings import read_ratings
    from pair_agent.logs.sources import check_not_a_source
    from pair_agent.rerank.reranker import Reranker

    if output:
        check_not_a_source(output, [*logs, *map(str, config.ratings)], config)
        check_sheet_name(output, config.overwrite)
    rated, reranker = read_ratings(config.ratings), Reranker.load(model, config.device)
    dialogues = load_logs_for(reranker.folder, logs, config)
    if rated:
        typer.echo(check_ratings(reranker, dialogues, config, rated).describe())
    if output:
        write_sheet(rows := choose_turns(reranker, dialogues, config, rated), output)
        config.save_beside(output)
        typer.echo(
            f"Wrote {len(rows):,} turns to {output}. Rate each from 1 (harmful) to 5 (the best reply here), then pass "
            f"--ratings {output} to `pair review` and to `pair train`."
        )


@with_config("judge", "llm", "rubric", "budget", "max_dialogues", "dry_run", "workers", "overwrite", "outcome_field")
def label(
    logs: Sources,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .jsonl file for the labels.")],
    config: LabelConfig,
) -> None:
    from pair_agent.evaluate.label import label
    from pair_agent.logs.sources import check_not_a_source

    check_not_a_source(output, logs, config)
    result = label(logs, output, config)
    if not config.dry_run:
        config.save_beside(output)
        typer.echo(result.describe())
        typer.echo(f"Next: {shlex.join(['pair', 'train', *logs, '--ratings', str(output), '-o', 'MODEL'])}")
