"""`pair chat`: the demo's page, as an application that is closed to other sites and contacts none."""

import os
from importlib import resources

import gradio as gr
from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pair_agent.agent.agent import Agent
from pair_agent.agent.config import DEMO_LLM, AgentConfig
from pair_agent.rerank.reranker import Reranker
from pair_agent.reward.io import read_summary
from pair_agent.serve.access import Guard
from pair_agent.ui import desk
from pair_agent.ui.chat_tab import chat_tab
from pair_agent.ui.config import PASSWORD_VARIABLE, ChatConfig
from pair_agent.ui.inspect_tab import inspect_tab
from pair_agent.ui.markup import parts
from pair_agent.ui.review_tab import review_tab

_POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
"""The browser fetches nothing from elsewhere, whatever a reply or a library asks for."""
_UPLOAD_LIMIT = "50mb"


def build_page(model: str | None, config: ChatConfig, password: str | None = None) -> ASGIApp:
    """Without a `model`, the page has the booking desk's, which is trained if need be."""
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    script = desk.Script() if model else desk.script()
    generator = script.generator(config)  # first, so that a bad name does not wait for the training
    reranker = Reranker.load(model or desk.trained_model())
    agent = Agent(reranker, generator, **config.model_dump(include=set(AgentConfig.model_fields)))

    with gr.Blocks(title="PAIR", analytics_enabled=False, delete_cache=(600, 3600)) as page:
        gr.HTML(parts.about(config.llm or DEMO_LLM, read_summary(reranker.folder), script.advice), elem_id="about")
        with gr.Tab("Chat"):
            chat_tab(agent, config, script.openers, script.answers)
        with gr.Tab("Inspect", render_children=True):
            inspect_tab(agent)
        with gr.Tab("Review"):
            review_tab(reranker)
    app = gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        page,
        "",
        theme=gr.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css=resources.files(__package__).joinpath("templates/page.css").read_text(encoding="utf-8"),
        max_file_size=_UPLOAD_LIMIT,
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        mcp_server=False,
        show_error=False,
    )
    return Guard(_with_policy(app), password, PASSWORD_VARIABLE)


def _with_policy(app: ASGIApp) -> ASGIApp:
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"content-security-policy", _POLICY)]
            await send(message)

        await app(scope, receive, send_with_policy)

    return respond
