"""`pair serve` and `pair chat`."""

import os
from typing import Annotated

import typer

from pair_agent.cli.options import with_config
from pair_agent.serve.config import KEY_VARIABLE, ServeConfig
from pair_agent.ui.config import PASSWORD_VARIABLE, ChatConfig


@with_config("upstream", "llm", "n", "host", "port", "record", "holdout", "fallback_reply", "device")
def serve(
    model: Annotated[str, typer.Argument(help="A folder that `pair train` wrote.")],
    config: ServeConfig,
) -> None:
    from pair_agent.serve.listen import bind, run

    key = os.environ.get(KEY_VARIABLE)
    with bind(config.host, config.port, key, KEY_VARIABLE) as listener:
        from pair_agent.rerank.reranker import Reranker
        from pair_agent.serve.api import build_api

        api = build_api(Reranker.load(model, config.device), config, key)
        if config.record:
            config.save_beside(config.record)
        run(api, listener, "Serving PAIR")


@with_config("llm", "upstream", "system", "n", "host", "port", "record")
def chat(
    config: ChatConfig,
    model: Annotated[
        str | None, typer.Argument(help="A folder that `pair train` wrote. By default, a model of a simulated desk.")
    ] = None,
) -> None:
    from pair_agent.serve.listen import bind, run

    password = os.environ.get(PASSWORD_VARIABLE)
    with bind(config.host, config.port, password, PASSWORD_VARIABLE) as listener:
        from pair_agent.ui.page import build_page

        run(build_page(model, config, password), listener, "Open the demo")
