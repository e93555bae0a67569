"""The Chat tab holds a conversation with the agent, and shows each turn's candidates."""

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import gradio as gr

from pair_agent.agent.agent import Agent
from pair_agent.agent.choice import Choice
from pair_agent.dialogue import Record
from pair_agent.errors import PairError
from pair_agent.logs.messages import parse_messages
from pair_agent.logs.store import Store
from pair_agent.logs.values import clean
from pair_agent.ui.config import TEMPERATURE, ChatConfig
from pair_agent.ui.markup import Row, parts, reporting

MAX_CHARACTERS = 4000
_REASONS = {
    "only": "There was no other sound candidate.",
    "first": "No candidate was clearly better than the first.",
    "commonest": "Most samples agreed on this, and no other was clearly better.",
    "better": "It scored clearly better than the first or commonest sample.",
    "all_broken": "Every sample was broken.",
    "all_poor": "Every candidate was poor.",
    "all_vetoed": "Every candidate was vetoed.",
    "unchecked": "The candidates could not be scored.",
}


class Turn(NamedTuple):
    said: str
    choice: Choice

    @property
    def sent(self) -> str:
        choice = self.choice
        return choice.text if choice.chosen is None else choice.candidates[choice.chosen].text

    @property
    def why(self) -> str:
        return _REASONS[self.choice.reason]

    @property
    def rows(self) -> list[Row]:
        rows = []
        for index, candidate in enumerate(self.choice.candidates):
            tags = {
                "sent": index == self.choice.chosen,
                "first sample": index == 0,
                f"drawn {len(candidate.samples)} times": len(candidate.samples) > 1,
                f"broken: {str(candidate.defect).replace('_', ' ')}": bool(candidate.defect),
                "poor": candidate.poor and not candidate.defect,
            }
            rows.append(Row(candidate.text, candidate.details, [tag for tag, applies in tags.items() if applies]))
        return rows


class Chat(NamedTuple):
    """One browser tab's conversation. It is replaced at each turn, and never changed."""

    name: str = ""
    turns: tuple[Turn, ...] = ()

    def messages(self, system: str | None) -> list[Record]:
        messages: list[Record] = [{"role": "system", "content": system}] if system else []
        for turn in self.turns:
            messages += [{"role": "user", "content": turn.said}, turn.choice.message]
        return messages


def chat_tab(agent: Agent, config: ChatConfig, openers: Sequence[str] = (), answers: Sequence[str] = ()) -> None:
    """`openers` are suggested for the first message, and `answers` for the later ones."""
    state, first_temperature = gr.State(Chat()), config.temperature or TEMPERATURE
    with gr.Row():
        with gr.Column():
            conversation = gr.HTML(parts.conversation([]), max_height=430, autoscroll=True, elem_id="conversation")
            box = gr.Textbox(
                label="Your message", show_label=False, placeholder="Your message", submit_btn="Send",
                max_length=MAX_CHARACTERS, autofocus=True,
            )  # fmt: skip
            with gr.Row() as first_row:
                suggestions = [gr.Button(text, size="sm") for text in openers]
            with gr.Row(visible=False) as later_row:
                suggestions += [gr.Button(text, size="sm", min_width=140) for text in answers]
            with gr.Row():
                n = gr.Slider(1, max(16, config.n), config.n, step=1, label="N replies")
                temperature = gr.Slider(0.05, 2, first_temperature, step=0.05, label="Temperature")
            with gr.Row():
                resolved, unresolved, new = (
                    gr.Button(text, size="md", min_width=110) for text in ("Resolved", "Not resolved", "New chat")
                )
            saved = gr.HTML(elem_id="saved")
        with gr.Column():
            candidates = gr.HTML(parts.turns_candidates([]), elem_id="candidates")
    outputs = [state, conversation, candidates, box, saved, first_row, later_row]

    def show(chat: Chat) -> tuple[Any, ...]:
        rows = gr.Row(visible=not chat.turns), gr.Row(visible=bool(chat.turns))
        return chat, parts.conversation(chat.turns), parts.turns_candidates(chat.turns), "", "", *rows

    @reporting
    def send(chat: Chat, text: str, n: float, temperature: float) -> Any:
        if not (text := clean(text or "")):
            return gr.skip()
        if len(text) > MAX_CHARACTERS:
            raise PairError(f"A message may have {MAX_CHARACTERS:,} characters at most.")
        messages = [*chat.messages(config.system), {"role": "user", "content": text}]
        options = {} if temperature == first_temperature else {"temperature": temperature}
        turn = Turn(text, agent.reply(messages, int(n), **options))
        return show(Chat(chat.name or f"chat-{uuid.uuid4().hex}", (*chat.turns, turn)))

    @reporting
    def save(chat: Chat, outcome: int) -> str:
        if not chat.turns:
            raise PairError("There is no conversation to save yet.")
        *history, reply = parse_messages(chat.messages(config.system))
        store = Store(config.record)
        store.add_turn(chat.name, history, reply)
        store.set_outcome(chat.name, outcome)
        config.save_beside(config.record)
        verdict = "resolved" if outcome else "not resolved"
        return parts.note(f"Saved as {verdict}. To learn from such chats: pair train {config.record} -o MODEL")

    # One at a time, so that each event sees the state that the last one left.
    queue: dict[str, Any] = {"concurrency_id": "chat", "api_visibility": "private", "show_progress_on": box}
    box.submit(send, [state, box, n, temperature], outputs, **queue)
    for button in suggestions:
        button.click(send, [state, button, n, temperature], outputs, **queue)
    resolved.click(lambda chat: save(chat, 1), state, saved, **queue)
    unresolved.click(lambda chat: save(chat, 0), state, saved, **queue)
    new.click(lambda: show(Chat()), None, outputs, **queue)
