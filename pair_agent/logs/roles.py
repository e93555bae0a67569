"""Who is speaking: a log's names for the roles."""

from collections.abc import Iterable
from typing import Any

from pair_agent.dialogue import ROLES, Role
from pair_agent.errors import PairError
from pair_agent.logs.names import fold
from pair_agent.logs.options import LogOptions
from pair_agent.logs.records import Origin, UnclearError
from pair_agent.logs.values import blank, encodable, scalar, shown

CALLERS = ("functioncall", "toolcall")
"""ShareGPT's roles for an agent message whose text is a tool call."""

_NAMES: dict[Role, tuple[str, ...]] = {
    "user": ("user", "customer", "human", "client", "caller", "visitor", "guest", "enduser", "prompter", "usr"),
    "agent": (
        *("assistant", "agent", "bot", "chatbot", "ai", "gpt", "chatgpt", "claude", "model"),
        *("virtualagent", "aiagent", "aiassistant", *CALLERS),
    ),
    "system": ("system", "developer"),
    "tool": ("tool", "function", "observation", "functionresponse", "toolresponse", "toolresult", "ipython"),
    "staff": ("staff",),
}
_USUAL: dict[str, Role | None] = {name: role for role, names in _NAMES.items() for name in names}
_MACHINES = frozenset(["bot", "chatbot", "ai", "virtualagent", "aiagent", "aiassistant"])


class Roles:
    """Maps labels to roles. None is a role that is ignored."""

    def __init__(self, options: LogOptions, origin: Origin) -> None:
        self._origin = origin
        self._flagged: dict[str, Role | None] = {}
        for role in (*ROLES, None):
            for name in getattr(options, f"{role or 'ignore'}_role"):
                if self._flagged.setdefault(fold(name), role) != role:
                    raise UnclearError(f"The role {shown(name)} is given to two of the --...-role flags")
        self._by_name = _USUAL | self._flagged
        self._by_label: dict[str, Role | None] = {}

    def knows(self, label: str) -> bool:
        return fold(label) in self._by_name

    def of(self, label: Any) -> Role | None:
        try:
            return self._by_label[label]
        except (KeyError, TypeError):
            pass
        if blank(label):
            raise PairError("a message has no role")
        name = scalar(label)
        if len(name) > 200 or name != encodable(name) or not self.knows(name):
            raise PairError(
                f"unknown role {shown(name)}. Say who that is with --user-role, --agent-role, --staff-role (a person "
                "who takes over), --system-role, --tool-role or --ignore-role"
            )
        role = self._by_label[name] = self._by_name[fold(name)]
        self._origin.roles[name.strip()] = role or "ignored"
        return role

    def check_cast(self, labels: Iterable[str]) -> None:
        """Look for a person who took over, among the labels of one dialogue."""
        names = {fold(label) for label in labels}
        unflagged = names - self._flagged.keys()
        if "human" in unflagged and any(self._by_name.get(name) == "user" for name in names - {"human"}):
            raise UnclearError(
                "'human' speaks beside another user, so it may be a person who took over from the bot. "
                "Pass --staff-role human, --agent-role human or --user-role human"
            )
        if "agent" in unflagged and names & _MACHINES:
            self._origin.note(
                "Some dialogues have both a bot and an 'agent', and the turns of both are actions. "
                "If 'agent' is a person who takes over, pass --staff-role agent."
            )
