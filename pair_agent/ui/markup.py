"""Render the demo's HTML, in which text from users and models stays text, and show its errors in the page."""

import functools
from collections.abc import Callable
from importlib import resources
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


def asset(name: str) -> str:
    """Read a style sheet or a script that lies among the templates."""
    return resources.files(__package__).joinpath("templates", name).read_text(encoding="utf-8")


def explain(error: Exception) -> str:
    """Return an error's message for the page. It may quote a conversation, so it stays out of the log."""
    if isinstance(error, PairError):
        return str(error)
    log_failure("The demo failed", error)
    return f"{type(error).__name__}: {error}"


def reporting(handler: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Show a handler's error in a toast, which leaves by itself."""

    @functools.wraps(handler)
    def handle(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return handler(*arguments, **keywords)
        except Exception as error:
            raise gr.Error(str(literal(explain(error))), print_exception=False) from None

    return handle
