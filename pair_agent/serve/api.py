"""`pair serve`: the routes, and how their errors reach a client."""

import sys
from collections import Counter
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from pair_agent.agent.remote import UpstreamError
from pair_agent.errors import PairError
from pair_agent.rerank.reranker import Reranker
from pair_agent.serve.admission import Bodies
from pair_agent.serve.answers import RefusalError, answer, log, log_failure
from pair_agent.serve.config import KEY_VARIABLE, ServeConfig
from pair_agent.serve.experiment import Experiment
from pair_agent.serve.guard import Guard
from pair_agent.serve.proxy import Proxy
from pair_agent.serve.reranking import Reranking
from pair_agent.serve.scorer import Scorer

Handler = Callable[[Request], Awaitable[Response]]

COUNTERS = (
    *("requests", "refused", "busy", "errors", "scored", "batches", "held_out", "outcomes"),
    *("changed", "all_equal", "fallbacks", "scoring_failures", "upstream_failures", "store_failures"),
)


def build_api(reranker: Reranker, config: ServeConfig, key: str | None = None) -> ASGIApp:
    """The API as an ASGI application. With a `key`, clients must send it as a bearer token."""
    # PyTorch lets go of the interpreter at every operation. Behind a large request's Python code, it would wait the
    # default 5 ms to get it back, hundreds of times a request.
    sys.setswitchinterval(min(sys.getswitchinterval(), 0.0002))
    counts = Counter(dict.fromkeys(COUNTERS, 0))
    bodies = Bodies(config.max_megabytes, config.max_queue // 2)
    scorer, experiment = Scorer(reranker, config.max_queue, counts), Experiment(config, bodies, counts)
    proxy = Proxy(config, bool(key), bodies, scorer, experiment, counts) if config.upstream else None

    async def health(request: Request) -> Response:
        return answer({"status": "ok"} | ({**counts, "waiting": scorer.waiting} if request.scope["trusted"] else {}))

    app = FastAPI(openapi_url=None, redirect_slashes=False)
    rerank = _answering(Reranking(bodies, scorer, experiment, config.max_candidates).rerank, counts)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        app.add_route(path, rerank, ["POST"])
    app.add_route("/v1/chat/completions", _answering(proxy.complete if proxy else _no_proxy, counts), ["POST"])
    app.add_route("/v1/models", _answering(proxy.models if proxy else _no_proxy, counts), ["GET"])
    app.add_route("/v1/feedback", _answering(experiment.feedback, counts), ["POST"])
    app.add_route("/health", health, ["GET"])
    return Guard(app, key, KEY_VARIABLE, open_paths=("/health",))


async def _no_proxy(_: Request) -> Response:
    raise RefusalError(404, "There is no language model here. Start the server with --upstream URL.")


def _answering(handler: Handler, counts: Counter[str]) -> Handler:
    async def handle(request: Request) -> Response:
        counts["requests"] += 1
        try:
            return await handler(request)
        except UpstreamError as error:
            log.warning("The upstream %s.", error.cause)
            wait = {"Retry-After": error.retry_after} if error.retry_after and error.retry_after.isascii() else None
            counter, refusal = "upstream_failures", RefusalError(error.status, str(error), wait)
        except RefusalError as error:
            counter, refusal = "busy" if error.status == 503 else "refused", error
        except (PairError, ClientDisconnect) as error:
            counter, refusal = "refused", RefusalError(400, f"Bad request: {str(error).removesuffix('.')}.")
        except Exception as error:
            log_failure("A request failed", error)
            counter, refusal = "errors", RefusalError(500, f"The server failed with {type(error).__name__}.")
        counts[counter] += 1
        return refusal.response()

    return handle
