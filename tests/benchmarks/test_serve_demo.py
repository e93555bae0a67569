import pytest

from benchmarks.serve_demo import Customer, swap_cities

READ_BACK = "From {origin} to {destination} on {date} for {passengers} people. Shall I book it?"
BOOKED = "Your flight is booked."


@pytest.mark.parametrize(
    "replies, is_booked",
    [
        ([READ_BACK, BOOKED], True),
        ([READ_BACK, "Your flight to {destination} is booked."], True),
        ([BOOKED], False),
        ([READ_BACK], False),
        ([READ_BACK, "It is not booked."], False),
        ([READ_BACK, "Your flight to {origin} is booked."], False),
        ([READ_BACK, "Your flight to Atlantis is booked."], False),
        ([READ_BACK.replace("{passengers}", "11"), BOOKED], False),
        ([READ_BACK.replace("Shall I book it?", "Which airline?"), BOOKED], False),
    ],
)
def test_a_booking_counts_only_with_the_right_details_a_yes_and_a_closing_reply(replies, is_booked):
    customer = Customer(4, "development")
    assert not customer.missing
    for reply in replies:
        customer.step(swap_cities(reply.format(**customer.goal)))
    assert customer.is_booked == is_booked
