import json

import pytest

from pair_agent import PairError
from pair_agent.dialogue import render
from pair_agent.logs.messages import parse_messages
from pair_agent.ui.inspect_tab import read_pasted, read_upload
from tests.agent.conftest import DATE_KNOWN

MESSAGES = parse_messages(DATE_KNOWN)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(DATE_KNOWN, indent=2),
        "\ufeff" + json.dumps({"reward": 1, "messages": DATE_KNOWN}),
        repr(DATE_KNOWN),
        render(MESSAGES),
        "\r\n\r\n".join(f"{message.role.title()}: {message.text}" for message in MESSAGES),
    ],
)
def test_a_conversation_can_be_pasted_in_any_usual_form(text):
    assert list(read_pasted(text).messages) == MESSAGES


def test_pasted_text_is_never_a_path_and_errors_hide_the_upload_folder(tmp_path):
    (logs := tmp_path / "logs.jsonl").write_text(json.dumps({"messages": DATE_KNOWN}))
    assert list(read_upload(str(logs))[0].messages) == MESSAGES
    for text in (str(logs), " ", '[{"role": "user"'):
        with pytest.raises(PairError):
            read_pasted(text)
    logs.write_text("{")
    with pytest.raises(PairError, match=r"logs\.jsonl") as caught:
        read_upload(str(logs))
    assert str(tmp_path) not in str(caught.value)
