"""The Review tab is `pair review` in a browser.

The browser keeps the sheet and its ratings (templates/review.js), and sends it along with each request. The server
keeps nothing, so it has no rating to lose, and none to show to somebody else.
"""

import base64
import json
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from pydantic import TypeAdapter

from pair_agent.dialogue import parse_rendered
from pair_agent.envs.agents import simulate, write_logs
from pair_agent.envs.config import SimulateConfig
from pair_agent.errors import PairError
from pair_agent.evaluate.config import Pick, ReviewConfig
from pair_agent.evaluate.review import Row, check_ratings, choose_turns, ratings_of, read_sheet, write_sheet
from pair_agent.logs.corpus import Logs
from pair_agent.logs.load import load_logs
from pair_agent.rerank.reranker import Reranker
from pair_agent.ui.markup import asset, environment, reporting
from pair_agent.ui.uploads import for_visitors, logs_inputs, read_uploads

_PICKS = [
    ("At odds with the outcome", "at-odds"),
    ("Most uncertain", "uncertain"),
    ("At random, for a check", "random"),
]
_SIMULATED = SimulateConfig(dialogues=200, seed=7)
_DIALOGUES = 300
"""Turns are picked from a sample of this size, as someone is waiting."""
_MOST_TURNS = 500
_ROWS = TypeAdapter(list[Row])
_parts: Any = environment.get_template("review.html").module

Answer = tuple[Any, list[str]]
"""A handler gives a value for the page's script, and notes for the user."""


def pick_turns(
    reranker: Reranker, uploads: list[str] | None, flags: str | None, pick: Pick, count: int, sheet: str
) -> Answer:
    """Choose turns that the browser's `sheet` has no rating for."""
    logs, rated = _read_logs(reranker, uploads, flags), ratings_of(_ROWS.validate_json(sheet))
    config = ReviewConfig(pick=pick, turns=count, max_dialogues=max(_DIALOGUES, len(rated) + count))
    rows = choose_turns(reranker, logs, config, rated)
    source = ", ".join(Path(upload).name for upload in uploads or ()) or "the simulated logs"
    notes = [f"Picked {len(rows)} unrated turns from {source}.", *logs.notes]
    if rows[0].picked != pick:
        notes.append("These logs have no outcomes for a turn to be at odds with, so the most uncertain were picked.")
    return _for_the_page(rows), notes


def open_sheet(upload: str) -> Answer:
    rows = read_sheet(Path(upload))
    return _for_the_page(rows), [f"Opened {len(rows):,} turns, of which {len(ratings_of(rows)):,} have a rating."]


def check_model(reranker: Reranker, uploads: list[str] | None, flags: str | None, sheet: str) -> Answer:
    rated = ratings_of(_ROWS.validate_json(sheet))
    if not rated:
        raise PairError("No turn has a rating yet.")
    return None, [check_ratings(reranker, _read_logs(reranker, uploads, flags), ReviewConfig(), rated).describe()]


def download_sheet(sheet: str) -> Answer:
    rows = _ROWS.validate_json(sheet)
    if not rows:
        raise PairError("There is no sheet yet. Pick turns first.")
    return _download("review.xlsx", partial(write_sheet, rows)), []


def download_logs() -> Answer:
    return _download("simulated.jsonl", partial(write_logs, _SIMULATED)), []


def _read_logs(reranker: Reranker, uploads: list[str] | None, flags: str | None) -> Logs:
    return read_uploads(reranker.folder, uploads, flags or "") if uploads else load_logs(simulate(_SIMULATED))


def _for_the_page(rows: Sequence[Row]) -> list[dict[str, Any]]:
    def messages(cell: str) -> list[tuple[str, str]]:
        return [(message.role, message.text) for message in parse_rendered(cell)]

    return [{"row": row._asdict(), "prefix": messages(row.prefix), "reply": messages(row.action)} for row in rows]


def _download(name: str, write: Callable[[Path], object]) -> dict[str, str]:
    """Make a file for the browser to save. None stays on the server, where it could go stale or be fetched."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, name))
        return {"name": name, "base64": base64.b64encode(Path(folder, name).read_bytes()).decode()}


def review_tab(reranker: Reranker) -> None:
    """Add the tab's components and events to the page that is being built."""
    gr.HTML(_parts.introduction())
    with gr.Row():
        with gr.Column(scale=2):
            files, flags = logs_inputs("Logs (without any, simulated ones)")
            pick = gr.Radio(_PICKS, value="at-odds", label="Which turns")
            count = gr.Slider(1, _MOST_TURNS, 20, step=1, label="How many")
            with gr.Row():
                begin = gr.Button("Pick turns", variant="primary")
                resume = gr.UploadButton("Open a sheet")
            picking_notes = gr.HTML(elem_id="picking-notes")
        with gr.Column(scale=3):
            gr.HTML(_parts.desk(), css_template=asset("review.css"), js_on_load=asset("review.js"), elem_id="desk")
            with gr.Row():
                download = gr.Button("Download the sheet", variant="primary", size="md")
                check = gr.Button("Check the model", size="md")
            sheet_notes = gr.HTML(elem_id="sheet-notes")
            gr.HTML(_parts.next_step())
            simulated = gr.Button("Download the simulated logs", size="md")
    sheet = gr.Textbox(visible=False)  # As a handler's last input, this stands for the browser's sheet.

    def on(trigger: Any, handler: Callable[..., Answer], inputs: list[Any], notes: gr.HTML, then: str = "") -> None:
        """Call `handler`, show its notes or its problem, and hand its value to the script's function `then`."""
        value = gr.Textbox(visible=False)

        @reporting
        def answer(*arguments: Any) -> tuple[str, str]:
            try:
                result, texts = handler(*arguments)
            except PairError as error:
                return "null", _parts.problem(for_visitors(str(error)))
            return json.dumps(result), _parts.notes(map(for_visitors, texts))

        with_sheet = f"async (...values) => [...values.slice(0, {len(inputs) - 1}), await pairReview.sheet()]"
        js = with_sheet if sheet in inputs else None
        event = trigger(answer, inputs, [value, notes], js=js, show_progress_on=notes, api_visibility="private")
        if then:
            event.success(None, value, js=f"text => {{ if (text !== 'null') pairReview.{then}(JSON.parse(text)) }}")

    on(begin.click, partial(pick_turns, reranker), [files, flags, pick, count, sheet], picking_notes, then="add")
    on(resume.upload, open_sheet, [resume], picking_notes, then="add")
    on(check.click, partial(check_model, reranker), [files, flags, sheet], sheet_notes)
    on(download.click, download_sheet, [sheet], sheet_notes, then="save")
    on(simulated.click, download_logs, [], sheet_notes, then="save")
