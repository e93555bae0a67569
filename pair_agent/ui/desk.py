"""The demo's language model. With no model and no prompt of the user's own, it works at a flight desk."""

from pathlib import Path

from pair_agent.agent.config import DEMO_LLM
from pair_agent.agent.generator import Generator
from pair_agent.dialogue import Message
from pair_agent.ui.config import TEMPERATURE, ChatConfig

ADAPTER = Path(__file__).with_name("desk_adapter")
"""The default language model is too small to follow a prompt, so recipes/demo_adapter.py taught it the job."""
JOB = "You take flight bookings."
_INSTRUCTIONS = (
    f"{JOB} You need the departure city, the destination, the date and the number of people. Ask for one missing "
    "detail at a time, in one short question. Then read all four back, and ask whether to book. After a yes, say that "
    "the flight is booked."
)


def demo_generator(config: ChatConfig, is_desk: bool) -> Generator:
    """At the desk, the default language model gets its adapter, and any other gets instructions."""
    given = config.model_dump(include={"temperature", "max_tokens", "seed"})
    local_defaults = {"temperature": TEMPERATURE}
    if not is_desk:
        return config.generator(local_defaults, **given)
    if config.llm:
        return config.generator(local_defaults, preamble=[Message("system", _INSTRUCTIONS)], **given)
    taught = config.model_copy(update={"llm": DEMO_LLM, "adapter": str(ADAPTER)})
    return taught.generator(local_defaults | {"max_tokens": 60}, preamble=[Message("system", JOB)], **given)
