import pytest

from pair_agent.dialogue import Message, ToolCall
from pair_agent.logs.redaction import mask_cards, redact_message


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("4111111111111111", "[card]"),
        ("Pay with 5555-5555-5555-4444.", "Pay with [card]."),
        ("amex 3782 822463 10005 ok", "amex [card] ok"),
        ("4111 1111 1111 1111 12 27 123", "[card] 12 27 123"),
        ("order 77 4111 1111 1111 1111", "order 77 [card]"),
        ("4111111111111111 6011111111111117", "[card] [card]"),
        ("no4111.1111.1111.1111x", "no[card]x"),
        ("4111\u00a01111\u00a01111\u00a01111", "[card]"),
        ("4111 - 1111 - 1111 - 1111", "[card]"),
        ("４１１１１１１１１１１１１１１１", "[card]"),
    ],
)
def test_a_card_is_masked_however_it_is_typed(text, masked):
    assert mask_cards(text) == masked


@pytest.mark.parametrize(
    "text", ["4111 1111 1111 1112", "1798887600008", "0.4111111111111111", "+49 151 2345 6789", "4" * 10_000]
)
def test_other_numbers_stay(text):
    assert mask_cards(text) == text


def test_a_calls_arguments_stay_json():
    call = ToolCall("pay", '{"amount": 12, "card": 4111111111111111, "notes": ["use\\n4111111111111111"]}')
    (masked,) = redact_message(Message("agent", "", (call,)), mask_cards).tool_calls
    assert masked.arguments == '{"amount": 12, "card": "[card]", "notes": ["use\\n[card]"]}'
