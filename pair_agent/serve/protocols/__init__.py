"""The protocols in which the proxy ranks replies. A new one is a subclass of `Protocol`, and an entry here."""

from pair_agent.serve.protocols.anthropic import AnthropicMessages
from pair_agent.serve.protocols.chat import ChatCompletions
from pair_agent.serve.protocols.responses import Responses

PROTOCOLS = (ChatCompletions(), Responses(), AnthropicMessages())
