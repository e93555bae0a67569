"""Single model calls, joined into the dialogues that they were part of, so that each action counts once.

Each call is linked to the call whose reply its history ends with. That makes trees: a path from a root to a leaf is a
dialogue, and a fork is a reply that was asked for again. Only hashes stay in memory.
"""

import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from xxhash import xxh3_64_intdigest

from pair_agent.dialogue import Dialogue, Message
from pair_agent.errors import PairError
from pair_agent.logs.corpus import Entry
from pair_agent.logs.history import SHORT_OPENING, is_greeting, prefix_hashes, user_characters
from pair_agent.logs.records import ReadReport
from pair_agent.logs.traces import LoggedCall
from pair_agent.logs.values import check_dialogue, grouped
from pair_agent.logs.writing import Spool, pack, unpack

_MOST_CANDIDATES = 20
"""How many calls with one reply are tried as the parent of a trimmed history."""


class _Call:
    """This is one request with one of its replies. Texts are hashes, of which 0 is none."""

    def __init__(self, logged: LoggedCall, reply: list[Message], choice: int, slot: int, position: int) -> None:
        self.conversation, self.trace, self.id = logged.conversation, logged.trace, logged.id
        self.is_wrapper, self.order, self.outcome = logged.kind == "wrapper", logged.order, logged.outcome
        self.tools, self.model = logged.tools, logged.model and sys.intern(logged.model)
        self.choice, self.slot, self.position = choice, slot, position

        history, messages = logged.history, logged.history + reply
        hashes = prefix_hashes(messages, seed=_hash(logged.previous_response_id))
        self.system = _hash(_system_prompt(history))
        self.request = hashes[len(history) - 1] if history else 0
        self.characters = user_characters(history)
        self.length, self.reply_length = len(messages), len(reply)

        replied = _last_action(messages)
        self.reply = _hash(messages[replied].text) if reply else 0
        self.through_reply = hashes[replied] if reply else 0
        self.trailing = len(messages) - 1 - replied if reply else 0
        """How many messages follow the reply's last action."""

        self.last_action = last = _last_action(history)
        """The index of the history's last agent message, or -1."""
        self.last_reply = _hash(history[last].text) if last >= 0 else 0
        self.through_last_action = hashes[last] if last >= 0 else 0
        self.before_last_action = hashes[last - 1] if last > 0 else 0

        self.parent: _Call | None = None
        self.start = 0
        """The index of the first message that the parent's dialogue lacks."""
        self.replaces = 0
        """How many messages at the end of the parent's dialogue give way to this call's."""
        self.children = self.tie = 0
        self.leader: _Call | None = None
        """A call of the same family that is nearer to its head, as in a union-find."""

    @property
    def scope(self) -> str:
        return self.conversation or self.trace or self.id

    def rank(self) -> tuple[float, int, int, int]:
        """Later calls have higher ranks."""
        return self.order, self.length, self.position, -self.choice

    def head(self) -> "_Call":
        """Return the call that stands for all those of one conversation, with its retries and side calls."""
        call = self
        while call.leader:
            call.leader = call.leader.leader or call.leader  # this shortens the way for the next time
            call = call.leader
        return call

    def join_family(self, other: "_Call") -> bool:
        """Merge two calls' families. Return False if they were one already."""
        own, others = self.head(), other.head()
        if own is not others:
            own.leader = others
        return own is not others


class CallJoiner:
    """A joiner takes calls in any order, and yields their dialogues once it has them all."""

    def __init__(self, report: ReadReport) -> None:
        self._report, self._counts = report, report.counts
        self._spool = Spool()
        self._calls: list[_Call] = []
        self._conversations: dict[str, str] = {}
        self._outcomes: dict[str, float] = {}
        """These two go by trace. A tracing tool often notes them on the outermost span only."""
        self._model_traces: set[str] = set()
        self._responses: dict[str, _Call] = {}
        self._previous: dict[_Call, str] = {}
        self._tools: dict[tuple[str, ...], tuple[str, ...]] = {}

    def add(self, logged: LoggedCall, where: str, position: int) -> None:
        if logged.trace and logged.conversation and logged.conversation != logged.trace:
            self._conversations[logged.trace] = logged.conversation
        if logged.trace and logged.outcome is not None and logged.kind != "model":
            self._outcomes[logged.trace] = logged.outcome
        if not logged.history and not logged.replies:
            if logged.kind == "model":
                self._report.ignore(where, "the model call was logged without its messages")
            else:
                self._counts["Spans that are not model calls, and were passed over"] += 1
            return
        if logged.kind == "model" and logged.trace:
            self._model_traces.add(logged.trace)
        logged = logged._replace(tools=self._tools.setdefault(logged.tools, logged.tools))  # one copy for all calls
        for choice, reply in enumerate(logged.replies or [[]]):
            slot = self._spool.append((where, logged.group, pack(logged.history + reply)))
            call = _Call(logged, reply, choice, slot, position)
            self._calls.append(call)
            if logged.response_id and not choice:
                self._responses[logged.response_id] = call
            if logged.previous_response_id:
                self._previous[call] = logged.previous_response_id

    def finish(self) -> Iterator[Entry]:
        calls = [call for call in self._calls if not (call.is_wrapper and call.trace in self._model_traces)]
        self._counts["Spans that only repeat their model calls, and were passed over"] = len(self._calls) - len(calls)
        self._calls = sorted(calls, key=_Call.rank)
        for call in calls:
            if call.conversation in ("", call.trace):
                call.conversation = self._conversations.get(call.trace, call.conversation)

        # From the surest evidence to the weakest. Each step sees only the calls that still have no parent.
        self._link_by_response_id()
        self._link_by_history(lambda call: [(call.last_action, call.through_last_action)])
        self._link_trimmed_histories()
        self._link_rewritten_replies()
        self._link_by_history(self._earlier_actions)
        self._link_calls_without_history()
        self._detach_side_calls()
        self._gather_families()

        for family in grouped(self._calls, _Call.head).values():
            yield from self._dialogues(family)

    def _orphans(self) -> list[_Call]:
        """Return the calls whose history holds a reply, but which have no parent yet."""
        return [call for call in self._calls if call.parent is None and call.last_action >= 0]

    def _link(self, child: _Call, parent: _Call, start: int, replaces: int) -> None:
        if child.join_family(parent):  # else the link would close a circle
            child.parent, child.start, child.replaces = parent, start, replaces
            parent.children += 1

    def _link_by_response_id(self) -> None:
        for call, previous in self._previous.items():
            if parent := self._responses.get(previous):
                self._link(call, parent, start=int(bool(call.system)), replaces=0)

    def _link_by_history(self, actions_of: Callable[[_Call], Iterable[tuple[int, int]]]) -> None:
        """Link each call to one whose request and reply begin its history: under its own id first, then under any.

        `actions_of` gives the index and the prefix hash of the history's agent messages to try, latest first.
        """
        by_reply = grouped(self._calls, lambda call: call.through_reply)
        children: dict[int, list[_Call]] = defaultdict(list)
        for call in self._orphans():
            for index, prefix in actions_of(call):
                if prefix in by_reply:
                    call.start = index + 1
                    children[prefix].append(call)
                    break
        for prefix, waiting in children.items():
            parents = grouped(by_reply[prefix], lambda call: call.scope)
            for scope, own in grouped(waiting, lambda call: call.scope).items():
                if scope and scope in parents:
                    self._pair(parents[scope], own, are_related=True)
            strangers = [call for call in waiting if call.parent is None]
            strangers.sort(key=lambda call: not call.reply)  # a failed call must not take its retry's parent
            ways = len({call.request for call in waiting})
            self._pair(by_reply[prefix], strangers, not is_greeting(by_reply[prefix][0].characters, ways))

    def _pair(self, parents: list[_Call], children: list[_Call], are_related: bool) -> None:
        """Give each child one of several equal parents. If they are related, any that are left over fork from one."""
        likenesses = [attrgetter("system", "outcome"), attrgetter("system"), attrgetter("outcome")]
        for signature in [*(likenesses if len(parents) > 1 else ()), lambda _: None]:
            free = grouped((parent for parent in reversed(parents) if not parent.children), signature)
            for child in children:
                pool = free.get(signature(child))
                if child.parent is None and pool and _may_continue(pool[-1], child):
                    parent = pool.pop()
                    self._link(child, parent, child.start, parent.trailing)
        by_outcome = {parent.outcome: parent for parent in parents}
        for child in children if are_related else ():
            parent = by_outcome.get(child.outcome, parents[-1])
            if child.parent is None and _may_continue(parent, child):
                self._link(child, parent, child.start, parent.trailing)

    def _earlier_actions(self, call: _Call) -> Iterator[tuple[int, int]]:
        """Look further back in a history, past calls that are missing from the logs."""
        history = self._messages(call)[: call.last_action]
        hashes = prefix_hashes(history)
        return ((index, hashes[index]) for index in reversed(range(len(history))) if history[index].role == "agent")

    def _link_trimmed_histories(self) -> None:
        """Link by the last reply alone, where a client dropped or changed older messages."""
        orphans = self._orphans()
        wanted = {call.last_reply for call in orphans} - {0}
        by_reply = grouped((call for call in self._calls if call.reply in wanted), lambda call: call.reply)
        in_conversation = grouped((c for same in by_reply.values() for c in same), lambda c: (c.conversation, c.reply))
        for child in orphans:
            candidates = in_conversation.get((child.conversation, child.last_reply), []) if child.conversation else []
            is_sure = bool(candidates)
            candidates = candidates or by_reply.get(child.last_reply, [])
            if not is_sure and len(candidates) > _MOST_CANDIDATES:
                continue
            end = bisect_right(candidates, child.order, key=lambda call: call.order)
            earlier = [call for call in candidates[max(0, end - _MOST_CANDIDATES) : end] if call is not child]
            overlapping = [call for call in earlier if self._overlaps(call, child, is_sure)]
            earlier = overlapping or (earlier if is_sure else [])
            if earlier:
                parent = max(earlier, key=lambda call: (not call.children, call.rank()))
                self._link(child, parent, child.last_action + 1, parent.trailing)

    def _overlaps(self, parent: _Call, child: _Call, is_sure: bool) -> bool:
        """Tell whether the child's history, up to its last reply, is how the parent's dialogue ends."""
        shared = [message for message in self._messages(child)[: child.last_action + 1] if message.role != "system"]
        ending = self._messages(parent)[: parent.length - parent.trailing][-len(shared) :]
        is_telling = is_sure or (user_characters(shared) > SHORT_OPENING and _may_continue(parent, child))
        return is_telling and prefix_hashes(ending) == prefix_hashes(shared)

    def _link_rewritten_replies(self) -> None:
        """Link to the only unanswered call at a request, where the client changed its reply before showing it."""
        unanswered = grouped((c for c in self._calls if c.reply_length and not c.children), lambda call: call.request)
        own = grouped((c for same in unanswered.values() for c in same), lambda call: (call.scope, call.request))
        for child in self._orphans():
            parents = own.get((child.scope, child.before_last_action)) if child.scope else None
            if not parents:
                parents = unanswered.get(child.before_last_action, [])
                if len(parents) != 1 or parents[0].characters <= SHORT_OPENING or parents[0].conversation:
                    continue
            parent = parents[-1]
            if parent.order <= child.order and _may_continue(parent, child) and self._same_job(parent, child):
                self._link(child, parent, child.last_action, parent.reply_length)

    def _link_calls_without_history(self) -> None:
        """Chain a conversation's calls by time, in logs whose requests hold only the newest message."""
        if any(call.last_action >= 0 for call in self._calls):
            return
        loose = (call for call in self._calls if call.conversation and call not in self._previous)
        for calls in grouped(loose, lambda call: call.conversation).values():
            calls.sort(key=lambda call: (call.order, call.position, -call.choice))
            last = calls[0]
            for call in calls[1:]:
                if not self._same_job(last, call) or self._quotes(call, last):
                    continue
                is_again = call.request == last.request and (last.parent is None or call.position == last.position)
                parent = last.parent if is_again else last
                if parent:
                    self._link(call, parent, start=int(bool(call.system)), replaces=0)
                last = call

    def _quotes(self, call: _Call, earlier: _Call) -> bool:
        """Tell whether a request is about an earlier one, as a request for a title is."""
        asked, said = (
            "\n".join(message.text for message in self._messages(one) if message.role == "user")
            for one in (call, earlier)
        )
        return len(said) > SHORT_OPENING // 2 and said in asked and said != asked

    def _detach_side_calls(self) -> None:
        """Take a call with other instructions off the history that it was shown, unless the dialogue went on."""
        for call in self._calls:
            if call.parent and not call.children and call.last_action >= 0 and not self._same_job(call.parent, call):
                call.parent.children -= 1
                call.parent = None

    def _same_job(self, one: _Call, other: _Call) -> bool:
        """Tell whether two calls' system prompts share half their words."""
        if one.system == other.system:
            return True
        ones, others = (set(_system_prompt(self._messages(call)).split()) for call in (one, other))
        return 2 * len(ones & others) >= max(len(ones), len(others))

    def _gather_families(self) -> None:
        """Bring together the calls of one id, and the alternatives at one prefix."""
        for key in (lambda call: call.scope, lambda call: call.position):
            for name, calls in grouped(self._calls, key).items():
                for call in calls[1:] if name else ():
                    call.join_family(calls[0])
        for request, calls in grouped(self._calls, lambda call: call.request).items():
            continued = [call for call in calls if call.children]
            characters = calls[0].characters
            ways = len(calls) - 1 if characters <= SHORT_OPENING else len(continued)
            if len(calls) == 1 or is_greeting(characters, ways):
                continue
            chosen = (continued or calls)[-1]
            for call in calls:
                if not call.children and call is not chosen:
                    call.tie = chosen.tie = request
                    if not (call.conversation and chosen.conversation):
                        call.join_family(chosen)

    def _dialogues(self, family: list[_Call]) -> Iterator[Entry]:
        """Yield the family's main dialogue, and then each other path with the actions that are new in it."""
        paths = _main_first([_path_to(call) for call in family if not call.children])
        main, name = paths[0], paths[0][0].scope
        has_one_outcome = len({call.outcome for call in family} - {None}) == 1
        segments: dict[_Call, tuple[str, str, tuple[Message, ...]]] = {}
        counted: set[int] = set()
        outcomes: list[float | None] = []
        for path in paths:
            own = [call for call in path if call not in segments]
            for call in own:
                where, group, packed = self._spool[call.slot]
                segments[call] = (where, group, unpack(packed[call.start :] if call.parent else packed))
            messages = _messages_along(path, [segments[call][2] for call in path])
            where = segments[own[0]][0]
            try:
                check_dialogue(len(messages))
                outcome = self._outcome_of(own, is_main=path is main)
            except PairError as error:
                self._report.reject(where, error)
                return
            marked = _with_context(messages, counted)
            if path is main:
                names = [name, *(text for call in reversed(own) for text in (call.conversation, call.trace, call.id))]
                own_name = name
            else:
                if own[0].choice or (has_one_outcome and outcome == outcomes[0] and _was_not_shown(own, main)):
                    outcome = None
                if not any(message.role == "agent" and not message.context for message in marked):
                    if outcome is None or outcome in outcomes:
                        self._counts["Calls that failed or repeat another, and add no action"] += 1
                        continue
                    marked = tuple(messages)
                self._counts["Retries, regenerations and side calls, kept as dialogues of their own"] += 1
                names = [call.id for call in reversed(own)]
                is_apart = own[0].parent is None and own[0].scope != name
                own_name = own[0].scope if is_apart else name and f"{name}#{len(outcomes) + 1}"
            outcomes.append(outcome)
            group = next((segments[call][1] for call in path if segments[call][1]), None)
            ties = [main[0].slot + 1, *(call.tie for call in own if call.tie)]
            dialogue = Dialogue(own_name, marked, outcome, group, path[-1].tools or path[0].tools, path[-1].model)
            yield Entry(dialogue, where, min(call.position for call in own), list(filter(None, names)), ties)

    def _outcome_of(self, calls: list[_Call], is_main: bool) -> float | None:
        known = [call.outcome for call in calls if call.outcome is not None]
        if len(set(known)) > 1:
            raise PairError(
                f"conflicting outcomes: one dialogue's calls have both {min(known):g} and {max(known):g}. "
                "If the field rates each reply, name it with --turn-reward-field; choose another with --outcome-field"
            )
        if is_main and not known:
            known = [self._outcomes[call.trace] for call in calls if call.trace in self._outcomes]
        return known[-1] if known else None

    def _messages(self, call: _Call) -> tuple[Message, ...]:
        return unpack(self._spool[call.slot][2])


def _may_continue(parent: _Call, child: _Call) -> bool:
    """Without an id in common, two outcomes that differ belong to two dialogues."""
    if parent.scope and parent.scope == child.scope:
        return True
    return parent.outcome is None or child.outcome is None or parent.outcome == child.outcome


def _path_to(leaf: _Call) -> list[_Call]:
    path = [leaf]
    while path[-1].parent:
        path.append(path[-1].parent)
    return path[::-1]


def _messages_along(path: list[_Call], segments: list[tuple[Message, ...]]) -> list[Message]:
    """Join the messages that each call of a path adds."""
    messages: list[Message] = []
    for call, segment in zip(path, segments, strict=True):
        del messages[len(messages) - (call.replaces if call.parent else 0) :]
        messages += segment
    is_last_empty = path[-1].reply_length == 1 and not messages[-1].text  # an empty reply, which nobody answered
    return messages[:-1] if is_last_empty else messages


def _main_first(paths: list[list[_Call]]) -> list[list[_Call]]:
    """Put first the dialogue as the user had it: the latest path among those that start as the longest one does."""
    threads = grouped(paths, lambda path: (path[0].system, path[0].request))
    main = max(threads.values(), key=lambda thread: _thread_rank(max(thread, key=len)))
    paths.sort(key=lambda path: path[-1].rank(), reverse=True)
    latest = max(main, key=lambda path: (path[-1].order, len(path), path[-1].rank()))
    return [latest, *(path for path in paths if path is not latest)]


def _thread_rank(path: list[_Call]) -> tuple[int, bool, float, int]:
    return len(path), bool(path[0].tools), -path[0].order, -path[0].position


def _was_not_shown(own: list[_Call], main: list[_Call]) -> bool:
    """Tell whether these calls are a discarded reply or a side call, which did not earn the conversation's outcome."""
    first = own[0]
    if first.conversation or first.trace:
        return len(own) == 1 or first.parent is not None
    is_passed_by = len(main) > 1 and main[-1].length > first.length
    return len(own) == 1 and (is_passed_by or first.system != main[0].system)


def _with_context(messages: list[Message], counted: set[int]) -> tuple[Message, ...]:
    """Mark as context the actions whose prefix hashes are `counted`, and count the others."""
    marked = []
    for message, prefix in zip(messages, prefix_hashes(messages), strict=True):
        is_repeat = message.role == "agent" and prefix in counted
        marked.append(message._replace(context=True, reward=None, labels=()) if is_repeat else message)
        counted.add(prefix)
    return tuple(marked)


def _last_action(messages: list[Message]) -> int:
    return next((index for index in reversed(range(len(messages))) if messages[index].role == "agent"), -1)


def _system_prompt(messages: Sequence[Message]) -> str:
    return messages[0].content if messages and messages[0].role == "system" else ""


def _hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode()) if text else 0
