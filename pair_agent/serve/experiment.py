"""Which arm a conversation is in, and the record of what it said and how it ended."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response
from xxhash import xxh3_64_intdigest

from pair_agent.dialogue import Message
from pair_agent.errors import PairError
from pair_agent.logs.messages import parse_messages
from pair_agent.logs.records import Record
from pair_agent.logs.store import Arm, Store
from pair_agent.logs.values import identifier, shown
from pair_agent.serve.admission import Bodies, Places, Workers, fields_of
from pair_agent.serve.answers import RefusalError, answer, log
from pair_agent.serve.config import ServeConfig

HEADER = "X-Conversation-Id"
_ID_CHARACTERS = 200
_STORE_SECONDS = 2
"""The longest that a reply waits for the store."""


class Conversation(NamedTuple):
    name: str
    arm: Arm


class Feedback(BaseModel):
    """A misspelt field is an error, as it would otherwise be an outcome lost."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    conversation_id: str | int | None = Field(default=None, validation_alias=AliasChoices("conversation_id", "id"))
    outcome: float | None = Field(default=None, validation_alias=AliasChoices("outcome", "reward"))
    satisfaction: float | None = None
    redundant_questions: float | None = None
    wrong_confirmations: float | None = None
    messages: list[Any] = []


def assigned_arm(name: str, holdout: float, seed: int) -> Arm:
    """Raising `holdout` only adds conversations to those held out."""
    return "held_out" if xxh3_64_intdigest(f"arm {name}".encode(), seed) < holdout * 2**64 else "reranked"


class Experiment:
    def __init__(self, config: ServeConfig, bodies: Bodies, counts: Counter[str]) -> None:
        self._config, self._bodies, self._counts = config, bodies, counts
        self._store = Store(config.record) if config.record else None
        self._workers = Workers(1, Places(config.max_queue, "requests are waiting for the store"))

    async def conversation(self, request: Request) -> Conversation:
        """A recorded conversation keeps the arm in which it began, whatever the settings have become."""
        if not self._store and not self._config.holdout:
            return Conversation("", "reranked")
        name = _checked(_header(request), f"--holdout and --record need the header {HEADER} on every request")
        known = await self._attempt(self._store.arm, name) if self._store else None
        arm = known or assigned_arm(name, self._config.holdout, self._config.seed)
        self._counts["held_out"] += arm == "held_out"
        return Conversation(name, arm)

    async def record(
        self, request: Request, conversation: Conversation, history: Sequence[Message], reply: Message
    ) -> None:
        """A client that has hung up never saw the reply, and may be turns ahead by now."""
        if self._store and not await request.is_disconnected():
            turn = (conversation.name, history, reply, conversation.arm, self._config.holdout)
            await self._attempt(self._store.add_turn, *turn)

    async def feedback(self, request: Request) -> Response:
        """Answers only once the outcome is on disk."""
        if not self._store:
            raise RefusalError(404, "Nothing is recorded. Start the server with --record PATH.")
        named, outcome, history, measures = await self._bodies.read(request, _read_feedback)
        if named and _header(request) not in ("", named):
            raise PairError(f"conversation_id and the header {HEADER} differ")
        name = _checked(named or _header(request), f"name the conversation by conversation_id or the header {HEADER}")
        try:
            known = await self._workers.run(self._store.set_outcome, name, outcome, history, measures)
        except PairError as error:
            self._note_failure(error)
            raise RefusalError(503, "The outcome could not be stored. Try again.", {"Retry-After": "1"}) from None
        if not known:
            raise RefusalError(404, f"No conversation {shown(name)} has been recorded.")
        self._counts["outcomes"] += 1
        return answer({"conversation_id": name, "stored": True})

    async def _attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """A store that fails costs nobody their reply. The next turn's history fills in what it missed."""
        try:
            return await asyncio.wait_for(self._workers.run(work, *arguments), _STORE_SECONDS)
        except (PairError, TimeoutError) as error:
            self._note_failure(error)
            return None

    def _note_failure(self, error: Exception) -> None:
        self._counts["store_failures"] += 1
        log.error("%s", str(error) or f"The store did not answer within {_STORE_SECONDS} seconds.")


def _read_feedback(body: Record) -> tuple[str, float | None, list[Message], dict[str, float]]:
    feedback = fields_of(body, Feedback)
    measures = feedback.model_dump(exclude={"conversation_id", "outcome", "messages"}, exclude_none=True)
    if feedback.outcome is None and not measures:
        raise PairError('there is no "outcome". It is a number, higher for better, or true or false')
    return identifier(feedback.conversation_id), feedback.outcome, parse_messages(feedback.messages), measures


def _header(request: Request) -> str:
    return identifier(request.headers.get(HEADER, "").encode("latin-1").decode(errors="backslashreplace"))


def _checked(name: str, remedy: str) -> str:
    if not name:
        raise PairError(remedy)
    if len(name) > _ID_CHARACTERS:
        raise PairError(f"a conversation's id may have {_ID_CHARACTERS} characters at most")
    return name
