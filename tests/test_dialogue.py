from hypothesis import given, settings
from hypothesis import strategies as st

from pair_agent.dialogue import ROLES, Message, ToolCall, parse_rendered, render

tricky = st.lists(st.sampled_from(["[User]:", "[Agent]: ", "\\", " ", "\n", "a", "]:", "é"])).map("".join)


def test_prefix_is_rendered_with_role_tags():
    assert render([Message("user", "Hi"), Message("agent", "Hello")]) == "[User]: Hi [Agent]: Hello"


def test_text_beside_a_tool_call_is_kept_with_the_call():
    call = ToolCall("find", '{"id":7}')
    assert Message("agent", "Looking.", (call,)).text == 'Looking.\nfind({"id":7})'
    assert Message("agent", "", (call,)).text == 'find({"id":7})'


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(ROLES), tricky)))
def test_rendering_is_reversible_whatever_the_text(turns):
    messages = [Message(*turn) for turn in turns]
    assert parse_rendered(render(messages)) == messages
