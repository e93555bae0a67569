"""The routes that change recorded conversations: posting an outcome, and erasing one."""

from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from pair_agent.dialogue import Message, Record
from pair_agent.errors import PairError
from pair_agent.logs.messages import parse_messages
from pair_agent.logs.store import Store
from pair_agent.logs.values import shown
from pair_agent.serve.conversations import HEADER, Conversations, as_name, given_name
from pair_agent.serve.limits import BodyReader, validate
from pair_agent.serve.metrics import Metrics
from pair_agent.serve.recorder import Recorder
from pair_agent.serve.wire import HttpError, json_response


class FeedbackBody(BaseModel):
    """A misspelt field is an error, as it would otherwise be an outcome lost."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    conversation_id: str | int | None = Field(default=None, validation_alias=AliasChoices("conversation_id", "id"))
    response_id: str | None = None
    outcome: float | None = Field(default=None, validation_alias=AliasChoices("outcome", "reward"))
    satisfaction: float | None = None
    redundant_questions: float | None = None
    wrong_confirmations: float | None = None
    messages: list[Any] = []

    @property
    def measures(self) -> dict[str, float]:
        return self.model_dump(exclude={"conversation_id", "response_id", "outcome", "messages"}, exclude_none=True)


@dataclass
class Feedback:
    bodies: BodyReader
    conversations: Conversations
    recorder: Recorder
    metrics: Metrics

    async def post(self, http: Request) -> Response:
        """Store an outcome, and answer only once it is on disk."""
        self.recorder.require_store()
        body, history = await self.bodies.read(http, _read)
        name = await self._name(http, body)
        if not await self.recorder.write(Store.set_outcome, name, body.outcome, history, body.measures):
            if name in self.recorder.missed:
                raise HttpError(507, f"The store failed while {shown(name)} went on, so it was not recorded.")
            raise HttpError(404, f"No conversation {shown(name)} has been recorded.")
        self.metrics.counts["outcomes"] += 1
        return json_response({"conversation_id": name, "stored": True})

    async def delete(self, http: Request) -> Response:
        name = as_name(http.path_params["name"])
        if not await self.recorder.write(Store.delete, name):
            raise HttpError(404, f"No conversation {shown(name)} has been recorded.")
        self.conversations.forget(name)
        return json_response({"conversation_id": name, "deleted": True})

    async def _name(self, http: Request, body: FeedbackBody) -> str:
        in_body, in_header = as_name(body.conversation_id), given_name(http.headers, {})
        if in_body and HEADER in http.headers and in_header not in ("", in_body):
            raise PairError(f"conversation_id and the header {HEADER} differ")
        if in_body or in_header:
            return in_body or in_header
        if not body.response_id:
            raise PairError(f"name the conversation by conversation_id, response_id or the header {HEADER}")
        reply_id = as_name(body.response_id)
        if match := await self.recorder.write(Store.find_by_reply, reply_id):  # behind the writes, which may hold it
            return match.name
        if reply_id in self.recorder.missed:
            raise HttpError(507, f"The store failed when {shown(reply_id)} went out, so it was not recorded.")
        raise HttpError(404, f"No one recorded conversation has the answer {shown(reply_id)}.")


def _read(fields: Record) -> tuple[FeedbackBody, list[Message]]:
    body = validate(fields, FeedbackBody)
    if body.outcome is None and not body.measures:
        raise PairError('there is no "outcome". It is a number, higher for better, or true or false')
    return body, parse_messages(body.messages)
