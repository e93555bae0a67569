"""`/rerank`, in our own form and in Cohere's."""

from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveInt
from scipy.special import expit
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pair_agent.dialogue import parse_rendered
from pair_agent.errors import PairError
from pair_agent.logs.records import Record
from pair_agent.logs.values import clean
from pair_agent.rerank.reranker import Request
from pair_agent.serve.admission import Bodies, fields_of
from pair_agent.serve.answers import RefusalError, answer
from pair_agent.serve.experiment import Experiment
from pair_agent.serve.scorer import Scorer


class RerankBody(BaseModel):
    """Other fields, such as Cohere's `model`, are passed over."""

    messages: list[Any] | None = None
    query: str | None = None
    candidates: list[Any] = Field(min_length=1, validation_alias=AliasChoices("candidates", "documents"))
    top_n: PositiveInt | None = None
    return_documents: bool | None = None


@dataclass
class Reranking:
    bodies: Bodies
    scorer: Scorer
    experiment: Experiment
    max_candidates: int

    async def rerank(self, http: HttpRequest) -> Response:
        body, request = await self.bodies.read(http, self._read)
        conversation = await self.experiment.conversation(http)
        result: Record = {"arm": conversation.arm}
        if conversation.arm == "held_out":  # all tie, so that any client keeps its first candidate
            scores = [0.0] * len(request.candidates)
        else:
            result["details"] = await self.scorer.details(request)
            scores = [details.score for details in result["details"]]
        order = sorted(range(len(scores)), key=lambda index: -scores[index])
        results: list[Record] = [{"index": i, "relevance_score": float(expit(scores[i]))} for i in order[: body.top_n]]
        if body.return_documents:
            results = [entry | {"document": {"text": _text(body, request, entry["index"])}} for entry in results]
        await self.experiment.record(http, conversation, request.messages, request.candidates[order[0]])
        return answer({"best": order[0], "scores": scores, **result, "results": results})

    def _read(self, fields: Record) -> tuple[RerankBody, Request]:
        body = fields_of(fields, RerankBody)
        if len(body.candidates) > self.max_candidates:
            count, limit = len(body.candidates), self.max_candidates
            raise RefusalError(413, f"There are {count:,} candidates, and the limit is {limit:,} (--max-candidates).")
        if (body.messages is None) == (body.query is None):
            raise PairError('give the conversation either as "messages" or as a "query"')
        turns = [turn._replace(content=clean(turn.content)) for turn in parse_rendered(body.query or "")]
        return body, Request.parse(body.messages or turns, [_unwrapped(document) for document in body.candidates])


def _unwrapped(document: Any) -> Any:
    """One of Cohere's documents may have other fields beside its text."""
    return (
        document["text"] if isinstance(document, dict) and document.keys() & {"text", "role"} == {"text"} else document
    )


def _text(body: RerankBody, request: Request, index: int) -> str:
    given = _unwrapped(body.candidates[index])
    return given if isinstance(given, str) else request.candidates[index].text
