"""The Inspect tab shows each turn's credit in a given conversation, and how other replies would have scored."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from pair_agent.agent.agent import Agent
from pair_agent.dialogue import Dialogue, Message
from pair_agent.errors import PairError
from pair_agent.logs.load import load_logs
from pair_agent.logs.messages import MessageReader
from pair_agent.logs.options import DEFAULTS
from pair_agent.logs.records import Origin
from pair_agent.rerank.reranker import Request
from pair_agent.ui.markup import Row, parts, reporting

MAX_DIALOGUES, MAX_MESSAGES, MAX_REPLIES = 200, 500, 64


def read_pasted(text: str) -> Dialogue:
    """Read a transcript, or JSON messages. The text is never taken for the name of a file."""
    if not (text := text.removeprefix("\ufeff").strip()):
        raise PairError("Paste a conversation first.")
    try:
        return Dialogue("pasted", tuple(MessageReader(DEFAULTS, Origin("text")).dialogue(text)))
    except PairError as error:
        raise PairError(f"Cannot read this conversation: {error}.") from None


def read_upload(path: str) -> list[Dialogue]:
    try:
        return load_logs(Path(path))[:MAX_DIALOGUES]
    except PairError as error:
        raise PairError(str(error).replace(path, Path(path).name)) from None


def inspect_tab(agent: Agent, example: str = "", other_replies: str = "") -> None:
    dialogues, current = gr.State([]), gr.State(())
    with gr.Row():
        with gr.Column():
            hint = "Lines that begin with User: and Agent:, or JSON messages"
            pasted = gr.Textbox(example, label="Conversation", info=hint, lines=6, max_lines=12)
            with gr.Row():
                read = gr.Button("Show credit", variant="primary")
                upload = gr.UploadButton("Upload logs")
            which = gr.Dropdown(label=f"Dialogue (the first {MAX_DIALOGUES} are listed)", visible=False)
            credits = gr.HTML(elem_id="credits")
        with gr.Column(visible=False) as trying:
            turn = gr.Dropdown(label="Try other replies at")
            others = gr.Textbox(other_replies, label="Other replies, one a line", lines=4)
            with gr.Row():
                score, draw = gr.Button("Score these", variant="primary"), gr.Button("Draw some")
            tried = gr.HTML(elem_id="tried")
    outputs = [current, credits, turn, tried, trying]

    def show(dialogue: Dialogue) -> tuple[Any, ...]:
        messages = dialogue.messages
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise PairError(f"The page shows 1 to {MAX_MESSAGES} messages, and this has {len(messages):,}.")
        rows = agent.reranker.details_many([Request(messages[:at], [messages[at]]) for at in dialogue.actions])
        credit = {at: row[0] for at, row in zip(dialogue.actions, rows, strict=True)}
        turns = [(f"Turn {number}: {messages[at].text[:60]}", at) for number, at in enumerate(credit, 1)]
        worst = min(credit, key=lambda at: credit[at].score, default=len(messages))
        choice = gr.Dropdown([*turns, ("The next reply", len(messages))], value=worst)
        return messages, parts.credits(messages, credit), choice, "", gr.Column(visible=True)

    @reporting
    def show_pasted(text: str) -> tuple[Any, ...]:
        return *show(read_pasted(text or "")), gr.Dropdown(visible=False)

    @reporting
    def list_upload(path: str) -> tuple[Any, ...]:
        found = read_upload(path)
        names = [(dialogue.id[:80], index) for index, dialogue in enumerate(found)]
        return found, gr.Dropdown(names, value=0, visible=len(found) > 1)

    @reporting
    def show_listed(found: list[Dialogue], index: int) -> tuple[Any, ...]:
        return show(found[index])

    @reporting
    def compare(messages: Sequence[Message], at: int, text: str) -> str:
        return ranked(messages, at, [line for line in (text or "").splitlines() if line.strip()])

    @reporting
    def compare_drawn(messages: Sequence[Message], at: int) -> str:
        if not at:
            raise PairError("The language model needs a message to answer. Choose a later turn.")
        choice = agent.reply(messages[:at])
        return ranked(messages, at, [candidate.text for candidate in choice.candidates])

    def ranked(messages: Sequence[Message], at: int, replies: list[str]) -> str:
        if not 0 < len(replies) <= MAX_REPLIES:
            raise PairError(f"Give 1 to {MAX_REPLIES} replies, one a line.")
        logged = [message.text for message in messages[at : at + 1]]
        texts = list(dict.fromkeys([*logged, *map(str.strip, replies)]))
        rows = zip(texts, agent.reranker.details(messages[:at], texts), strict=True)
        return parts.candidates([Row(text, details, ["sent"] if text in logged else []) for text, details in rows])

    private: dict[str, Any] = {"api_visibility": "private"}
    read.click(show_pasted, pasted, [*outputs, which], **private)
    listed = upload.upload(list_upload, upload, [dialogues, which], **private)
    for event in (listed.success, which.input):
        event(show_listed, [dialogues, which], outputs, **private)
    score.click(compare, [current, turn, others], tried, **private)
    draw.click(compare_drawn, [current, turn], tried, **private)
