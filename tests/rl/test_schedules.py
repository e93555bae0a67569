import pytest

from pair_agent.rl.schedules import linear


def test_a_linear_schedule_stays_at_its_end():
    assert [linear(0.4, 0.05, step, 10) for step in (0, 4, 10, 99)] == pytest.approx([0.4, 0.26, 0.05, 0.05])
    assert linear(0.4, 0.05, 0, 0) == 0.05
