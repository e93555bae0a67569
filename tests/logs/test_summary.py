import json
import subprocess
import sys

import typer
from typer.testing import CliRunner

from pair_agent.cli.inspect import inspect
from pair_agent.errors import PairError
from pair_agent.logs.summary import summarise
from tests.logs.writers import chat

TABLE = "Ticket ID,Speaker,Message,Resolved,Channel\n" + "".join(
    f"{n},Customer,{question},{resolved},web\n{n},Bot,Hello,,web\n"
    for n, (question, resolved) in enumerate([("Hi", "yes"), ("Hi", "yes"), ("Help", "no"), ("Hey", "")])
)


def run(*arguments):
    app = typer.Typer()
    app.command()(inspect)
    return CliRunner().invoke(app, arguments)


def test_the_summary_has_the_mapping_and_the_counts(save):
    summary = summarise(save("a.csv", TABLE))
    (source,) = summary["sources"]
    assert source["fields"] == {"id": "Ticket ID", "role": "Speaker", "text": "Message", "outcome": "Resolved"}
    assert (source["roles"], source["unused_fields"]) == ({"Customer": "user", "Bot": "agent"}, ["Channel"])
    assert (summary["records"], summary["dialogues"], summary["actions"], summary["duplicates"]) == (8, 4, 4, 1)
    assert (summary["outcomes"]["counts"], summary["outcomes"]["unknown"]) == ({"0": 1, "1": 2}, 1)
    assert summary["lengths"]["characters"]["max"] == 9


def test_the_command_shows_a_chosen_dialogue_as_text_or_json(save):
    assert "  [User]: Help\n  [Agent]: Hello\n" in run(save("a.csv", TABLE), "--show", "2").stdout
    assert json.loads(run("a.csv", "--json").stdout) == summarise("a.csv")


def test_every_bad_record_is_listed_and_fails_the_command_unless_skipped(save):
    result = run(save("a.jsonl", [{"messages": 1}, chat("a", "b"), chat("a"), chat("c", "d", reward="meh")]))
    assert isinstance(result.exception, PairError)
    for line in ("line 1: expected a list", "line 3: the dialogue has no agent turn", "line 4: the outcome 'meh'"):
        assert line in result.stdout
    assert run("a.jsonl", "--skip-bad").exit_code == 0


def test_text_from_the_logs_cannot_act_on_the_terminal(save):
    nasty = "\x1b]0;title\x07[bold]x[/nope]\x9b\u202e\nLeft out"
    output = run(save("a.jsonl", [chat(nasty, "b", id=nasty, **{nasty: 1}), chat("a", "b", reward=nasty)])).stdout
    assert "[bold]x[/nope]" in output
    assert output.replace("\n", "").isprintable()
    assert output.count("\nLeft out") == 1


def test_the_command_and_its_options_import_no_heavy_library():
    code = "import sys, pair_agent.cli.inspect; print({'numpy', 'pyarrow', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
