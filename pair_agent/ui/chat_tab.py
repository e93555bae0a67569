"""The Chat tab holds a conversation with the agent, and shows each turn's candidates.

The browser tab keeps the conversation (templates/chat.js) and sends all of it with each call. So the server holds no
chat that a restart could lose, and stores none until its outcome is marked.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import gradio as gr
import orjson
from pydantic import BaseModel
from xxhash import xxh32_hexdigest

from pair_agent.agent.agent import Agent
from pair_agent.agent.choice import Choice
from pair_agent.dialogue import Record
from pair_agent.envs.understanding import claims_booked
from pair_agent.errors import PairError
from pair_agent.logs.messages import parse_messages
from pair_agent.logs.store import Store
from pair_agent.ui.config import TEMPERATURE, ChatConfig
from pair_agent.ui.markup import Row, asset, environment, explain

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
_parts: Any = environment.get_template("chat.html").module


class Chat(BaseModel):
    """The browser sends this with each call."""

    id: str
    messages: list[Record]
    n: int
    temperature: float
    outcome: Literal[0, 1] | None = None


def chat_tab(agent: Agent, config: ChatConfig, is_desk: bool) -> None:
    """The flight desk suggests messages, and asks for the outcome once the agent says that it has booked."""
    system = [{"role": "system", "content": config.system}] if config.system else []
    first_temperature = config.temperature or TEMPERATURE

    def reply(chat: Chat) -> Record:
        if (length := len(chat.messages[-1]["content"])) > MAX_CHARACTERS:
            raise PairError(f"That message has {length:,} characters. Shorten it to {MAX_CHARACTERS:,}.")
        options = {} if chat.temperature == first_temperature else {"temperature": chat.temperature}
        choice = agent.reply([*system, *chat.messages], chat.n, **options)
        return {
            "message": choice.message,
            "html": _parts.reply(choice),
            "candidates": _parts.choice(len(chat.messages) // 2 + 1, _REASONS[choice.reason], _rows(choice)),
            "closes": is_desk and claims_booked(choice.text),
        }

    def save(chat: Chat) -> Record:
        if not chat.messages:
            raise PairError("There is no conversation to save yet.")
        # A chat that has gone on since it was marked is saved as a branch, beside what the first mark was about.
        name = f"chat-{chat.id}~{xxh32_hexdigest(orjson.dumps(chat.messages))}"
        *history, last = parse_messages([*system, *chat.messages])
        store = Store(config.record)
        store.add_turn(name, history, last)
        store.set_outcome(name, chat.outcome)
        config.save_beside(config.record)
        return {"html": _parts.saved(chat.outcome, str(config.record))}

    markup = _parts.tab(config.n, first_temperature, is_desk)
    gr.HTML(markup, js_on_load=asset("chat.js"), server_functions=[_for_browser(reply), _for_browser(save)])


def _for_browser(handler: Callable[[Chat], Record]) -> Callable[[Record], Any]:
    """Give a handler threads of its own, so that saving never waits behind replies, and return its errors as text."""
    threads = ThreadPoolExecutor(32)

    async def call(chat: Record) -> Record:
        try:
            return await asyncio.wrap_future(threads.submit(handler, Chat(**chat)))
        except Exception as error:
            return {"error": explain(error)}

    call.__name__ = handler.__name__
    return call


def _rows(choice: Choice) -> list[Row]:
    rows = []
    for index, candidate in enumerate(choice.candidates):
        tags = {
            "sent": index == choice.chosen,
            "first sample": index == 0,
            f"drawn {len(candidate.samples)} times": len(candidate.samples) > 1,
            f"broken: {str(candidate.defect).replace('_', ' ')}": bool(candidate.defect),
            "poor": candidate.poor and not candidate.defect,
        }
        rows.append(Row(candidate.text, candidate.details, [tag for tag, applies in tags.items() if applies]))
    return rows
