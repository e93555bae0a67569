"""Answers and errors on the wire, and failures in the log."""

import json
import logging
import traceback
from typing import Any

from starlette.responses import Response

from pair_agent.errors import PairError

log = logging.getLogger("pair_agent.serve")


class RefusalError(PairError):
    """A request that gets an error status."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers

    def response(self) -> Response:
        """OpenAI's clients look for `error.message`, and Cohere's for `message`."""
        error = {"message": str(self), "type": "server_error" if self.status >= 500 else "invalid_request_error"}
        return answer({"error": error, "message": str(self)}, self.headers, self.status)


def answer(body: Any, headers: dict[str, str] | None = None, status: int = 200) -> Response:
    return Response(to_wire(body), status, headers, "application/json")


def to_wire(body: Any) -> str:
    """The standard library writes back what others would not, such as huge integers and half emoji."""
    return json.dumps(body, separators=(",", ":"))


def log_failure(what: str, error: BaseException) -> None:
    """The error's kind and place. Its message may quote a conversation, and is left out."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    log.error("%s: %s in %s, line %s.", what, type(error).__name__, place.filename, place.lineno)
