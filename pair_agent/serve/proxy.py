"""`/v1/chat/completions`: the upstream's best of N, in place of its first."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pair_agent.agent.choice import Choice, choose, distinct, ranking
from pair_agent.agent.config import MAX_SAMPLES
from pair_agent.agent.generator import Draw
from pair_agent.dialogue import Message
from pair_agent.errors import PairError
from pair_agent.logs.messages import parse_messages
from pair_agent.logs.records import Record
from pair_agent.rerank.reranker import Request
from pair_agent.serve.admission import Bodies, Places, Workers, fields_of
from pair_agent.serve.answers import answer, log, log_failure, to_wire
from pair_agent.serve.config import ServeConfig
from pair_agent.serve.experiment import Experiment
from pair_agent.serve.scorer import Scorer


class ChatBody(BaseModel):
    """The fields that concern the proxy. All others go to the upstream as they came."""

    messages: list[Any] = Field(min_length=1)
    n: int | None = Field(default=None, ge=1, le=MAX_SAMPLES)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


class Proxy:
    def __init__(
        self,
        config: ServeConfig,
        has_key: bool,
        bodies: Bodies,
        scorer: Scorer,
        experiment: Experiment,
        counts: Counter[str],
    ) -> None:
        self._config, self._bodies, self._scorer, self._experiment = config, bodies, scorer, experiment
        self._counts = counts
        self._upstream = config.remote()
        self._passes_keys = not has_key and not self._upstream.has_key
        self._workers = Workers(config.max_queue, Places(config.max_queue, "requests are waiting for the upstream"))

    async def models(self, http: HttpRequest) -> Response:
        return answer(await self._workers.run(self._upstream.models, self._key(http)))

    async def complete(self, http: HttpRequest) -> Response:
        fields, body, history = await self._bodies.read(http, _read)
        conversation = await self._experiment.conversation(http)
        config, wanted = self._config, body.n or 1
        reranked = conversation.arm == "reranked" and not isinstance(history, PairError)
        if config.llm:
            fields["model"] = config.llm
        if config.temperature and reranked:
            fields["temperature"] = config.temperature
        n = max(config.n, wanted) if reranked else wanted
        draw = await self._workers.run(self._upstream.complete, fields, n, self._key(http))

        choices, report = draw.completion["choices"][:wanted], {"arm": conversation.arm, "reranked": False}
        try:
            if isinstance(history, PairError):
                raise history
            if reranked:
                choice = await self._choose(history, draw)
                choices, report = _ranked(draw, choice)[:wanted], report | _report(choice)
        except Exception as error:
            self._counts["scoring_failures"] += 1
            log_failure("Scoring failed, so the first candidate went out", error)
        completion = draw.completion | {"choices": [c | {"index": i} for i, c in enumerate(choices)], "pair": report}
        try:
            if not isinstance(history, PairError):
                await self._experiment.record(http, conversation, history, next(iter(distinct(Draw(completion)))))
        except PairError as error:
            log_failure("A reply could not be read, and was not recorded", error)

        headers = {"X-Pair-Arm": conversation.arm} | ({"X-Pair-Hand-Off": "true"} if report.get("hand_off") else {})
        if not body.stream:
            return answer(completion, headers)
        chunks = _chunks(completion, bool((body.stream_options or {}).get("include_usage")))
        events = "".join(f"data: {to_wire(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
        return Response(events, headers=headers | {"Cache-Control": "no-cache"}, media_type="text/event-stream")

    async def _choose(self, history: list[Message], draw: Draw) -> Choice:
        groups = distinct(draw)
        choice = choose(draw, groups, await self._scorer.details(Request(history, list(groups))), self._config)
        self._counts.update(changed=choice.chosen != 0, fallbacks=bool(choice.fallback), all_equal=len(groups) == 1)
        if len(groups) == 1 and self._counts["all_equal"] in (1, 100) and self._config.n > 1:
            log.warning("All samples were equal. If they always are, the upstream is not sampling: see --temperature.")
        return choice

    def _key(self, http: HttpRequest) -> str | None:
        """Where the server has no key of either kind, a client's key is meant for the upstream."""
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        return key if self._passes_keys and scheme.lower() == "bearer" and key.isascii() else None


def _read(fields: Record) -> tuple[Record, ChatBody, list[Message] | PairError]:
    """Messages that PAIR cannot read may still suit the upstream."""
    body = fields_of(fields, ChatBody)
    try:
        return fields, body, parse_messages(body.messages)
    except PairError as error:
        return fields, body, error


def _ranked(draw: Draw, choice: Choice) -> list[Record]:
    """The upstream's choices: the one to send, the other candidates from best to worst, and then their duplicates."""
    order = sorted(ranking(choice.candidates), key=lambda index: index != choice.chosen)
    groups = [choice.candidates[index].samples for index in order]
    samples = [group[0] for group in groups] + [sample for group in groups for sample in group[1:]]
    fixed = [{"message": choice.message, "finish_reason": "stop"}] if choice.chosen is None else []
    return fixed + [draw.completion["choices"][sample] for sample in samples]


def _report(choice: Choice) -> Record:
    """It has no candidate's text: a client may pass the whole answer on to its user."""
    report: Record = {"reranked": True, "hand_off": choice.hand_off, "chosen": choice.chosen}
    report |= {"fallback": choice.fallback, "details": [candidate.details for candidate in choice.candidates]}
    return {name: value for name, value in report.items() if value is not None}


def _chunks(completion: Record, with_usage: bool) -> Iterator[Record]:
    """A finished completion as a stream. Nothing can be sent sooner, as the choice needs whole candidates."""
    head = {name: value for name, value in completion.items() if name not in ("choices", "usage", "pair")}
    head["object"] = "chat.completion.chunk"
    for choice in completion["choices"]:
        delta = {name: value for name, value in choice["message"].items() if value is not None}
        delta["role"] = "assistant"
        if delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        said = {"index": choice["index"], "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
        ended = {"index": choice["index"], "delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}
        yield head | {"choices": [said]} | ({} if choice["index"] else {"pair": completion["pair"]})
        yield head | {"choices": [ended]}
    if with_usage and "usage" in completion:
        yield head | {"choices": [], "usage": completion["usage"]}
