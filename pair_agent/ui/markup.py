"""Render the demo's HTML, in which text from users and models stays text, and show its errors in the page."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import gradio as gr
from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape
from scipy.special import expit

from pair_agent.errors import PairError
from pair_agent.logs.values import encodable
from pair_agent.reward.scoring import Details
from pair_agent.serve.wire import log_failure

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TEMPLATE_SIGNS = {ord(sign): f"&#{ord(sign)};" for sign in "${}`@\\"}
"""Gradio's HTML component has template languages of its own."""


class Row(NamedTuple):
    """A candidate, as it is listed."""

    text: str
    details: Details
    tags: list[str]


def literal(text: str) -> Markup:
    return Markup(str(escape(encodable(text))).translate(_TEMPLATE_SIGNS))


environment = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True)
environment.filters["literal"] = literal
environment.globals["share"] = lambda score: expit(score / 2)  # one scale for every turn's bars
parts: Any = environment.get_template("parts.html").module
"""Each macro of the template, as a function."""


def reporting(handler: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Show a handler's error in the page, and keep its message, which may quote a conversation, out of the log."""

    @functools.wraps(handler)
    def handle(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return handler(*arguments, **keywords)
        except Exception as error:
            if not isinstance(error, PairError):
                log_failure("The demo failed", error)
            message = str(error) if isinstance(error, PairError) else f"{type(error).__name__}: {error}"
            raise gr.Error(str(literal(message)), duration=None, print_exception=False) from None

    return handle
