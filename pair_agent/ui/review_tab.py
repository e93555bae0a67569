"""The Review tab is `pair review` in a browser. Text from the logs appears in text boxes only."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gradio as gr

from pair_agent.envs.agents import simulate
from pair_agent.envs.config import SimulateConfig
from pair_agent.evaluate.config import Pick, ReviewConfig
from pair_agent.evaluate.held_out import load_logs_for
from pair_agent.evaluate.review import Row, check_ratings, choose_turns, write_sheet
from pair_agent.logs.corpus import Logs
from pair_agent.logs.ratings import BEST, WORST, read_ratings
from pair_agent.rerank.reranker import Reranker
from pair_agent.ui.markup import reporting

_PICKS = [
    ("At odds with the outcome", "at-odds"),
    ("Most uncertain", "uncertain"),
    ("At random, for a check", "random"),
]
_SAMPLE = SimulateConfig(dialogues=200, seed=7)
_DIALOGUES, _MOST_TURNS = 500, 500


@dataclass
class _Session:
    """Its folder is removed when the browser tab's state is."""

    logs: Logs
    rows: list[Row]
    position: int = 0
    folder: tempfile.TemporaryDirectory[str] = field(default_factory=tempfile.TemporaryDirectory)

    def sheet(self) -> Path:
        write_sheet(self.rows, path := Path(self.folder.name, "review.xlsx"))
        return path


def review_tab(reranker: Reranker) -> None:
    """Add the tab's components and events to the page that is being built."""

    def read(upload: str | None) -> Logs:
        return load_logs_for(reranker.folder, upload or simulate(_SAMPLE), ReviewConfig())

    @reporting
    def start(upload: str | None, pick: Pick, count: int) -> tuple[Any, ...]:
        config, logs = ReviewConfig(pick=pick, turns=count, max_dialogues=_DIALOGUES), read(upload)
        session = _Session(logs, choose_turns(reranker, logs, config, {}))
        return session, gr.update(visible=True), "", None, *_turn(session)

    def agreement(logs: Logs, sheet: Path) -> str:
        return check_ratings(reranker, logs, ReviewConfig(), read_ratings([sheet])).describe()

    @reporting
    def finish(session: _Session) -> tuple[str, str]:
        sheet = session.sheet()
        if all(row.rating is None for row in session.rows):
            return "No turn has a rating yet. You can also fill in the sheet, and upload it below.", str(sheet)
        return f"{agreement(session.logs, sheet)}\nTo learn from them: pair train LOGS --ratings {sheet.name}", str(
            sheet
        )

    @reporting
    def read_back(upload: str | None, sheet: str) -> str:
        return agreement(read(upload), Path(sheet))

    session = gr.State()
    gr.Markdown(
        "Rate the turns that are most worth your time. The sheet that you get checks the model, and "
        "`pair train --ratings` learns from it. Without a file, the logs are simulated."
    )
    with gr.Row():
        upload = gr.File(label="Logs", height=140)
        with gr.Column():
            pick = gr.Radio(_PICKS, value="at-odds", label="Which turns")
            count = gr.Slider(1, _MOST_TURNS, 20, step=1, label="How many")
    begin = gr.Button("Pick turns", variant="primary")
    with gr.Column(visible=False) as desk:
        turn = [
            gr.Textbox(label="The dialogue so far", interactive=False, lines=6, max_lines=14),
            gr.Textbox(label="Reply to rate", interactive=False, max_lines=10),
        ]
        with gr.Row():
            words = {WORST: " Harmful", 3: " Changes nothing", BEST: " Best"}
            marks = {mark: gr.Button(f"{mark}{words.get(mark, '')}", min_width=80) for mark in range(WORST, BEST + 1)}
        with gr.Row():
            back, skip, done = gr.Button("Back"), gr.Button("Skip"), gr.Button("Get the sheet", variant="primary")
    result = gr.Textbox(label="Agreement with the ratings", interactive=False, lines=2)
    with gr.Row():
        download = gr.File(label="Your sheet", interactive=False, height=110)
        filled = gr.File(label="Or upload a filled sheet", file_types=[".xlsx", ".csv"], height=140)

    private: dict[str, Any] = {"api_visibility": "private"}
    begin.click(start, [upload, pick, count], [session, desk, result, download, *turn], **private)
    moves = [(back, -1, None), (skip, 1, None), *((button, 1, mark) for mark, button in marks.items())]
    for button, step, mark in moves:
        button.click(_move(step, mark), session, turn, show_progress="hidden", **private)
    done.click(finish, session, [result, download], **private)
    filled.upload(read_back, [upload, filled], result, **private)


def _move(step: int, mark: int | None) -> Any:
    def move(session: _Session) -> tuple[Any, Any]:
        if mark and session.position < len(session.rows):
            session.rows[session.position] = session.rows[session.position]._replace(rating=mark)
        session.position = min(max(session.position + step, 0), len(session.rows))
        return _turn(session)

    return move


def _turn(session: _Session) -> tuple[Any, Any]:
    if session.position == len(session.rows):
        return "", gr.update(value="", label="That was the last turn. Now get the sheet.")
    row = session.rows[session.position]
    label = f"Reply {session.position + 1} of {len(session.rows)}" + (f", rated {row.rating}" if row.rating else "")
    return row.prefix, gr.update(value=row.action, label=label)
