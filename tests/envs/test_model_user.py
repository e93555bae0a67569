import pytest
import yaml

from pair_agent.envs.load import load_environment
from tests.agent.conftest import upstream  # noqa: F401


@pytest.fixture
def server(upstream):  # noqa: F811
    return upstream


@pytest.fixture
def users(server, tmp_path):
    (tmp_path / "judge.py").write_text("def served(messages, goal):\n    return goal in messages[-2]['content']\n")

    def load(**changes):
        settings = {"model": "m", "base_url": server.url, "goals": ["tea"], "success": "judge.py:served"} | changes
        (tmp_path / "user.yaml").write_text(yaml.safe_dump(settings))
        return load_environment(str(tmp_path / "user.yaml"))

    return load


def test_a_model_plays_the_user_and_ones_own_function_judges(users, server):
    server.replies = ["I'm thirsty.", "Something hot.", "Thanks! [END]"]
    (episode,) = users(system="Serve drinks.").start([0])
    episode.step("What would you like?")
    assert not episode.done
    episode.step("Here is your tea.")
    assert episode.done and episode.success == 1
    assert [message.content for message in episode.messages[::5]] == ["Serve drinks.", "Thanks!"]
    seen = server.bodies[-1]["messages"]
    assert "Your goal: tea" in seen[0]["content"] and "Serve drinks." not in str(seen)
    assert seen[-2:] == [
        {"role": "assistant", "content": "Something hot."},
        {"role": "user", "content": "Here is your tea."},
    ]


def test_the_user_leaves_after_its_turns(users):
    env = users(max_turns=1)
    env.step(episodes := env.start(range(2)), ["tea", "water"])
    assert [(episode.done, episode.success) for episode in episodes] == [(True, 1), (True, 0)]


def test_held_out_goals_are_never_trained_on(users):
    env = users(goals=[f"drink {number}" for number in range(10)])
    goals = [{each.source.goal for each in env.start(range(12), split)} for split in ("train", "validation", "test")]
    assert len(set.union(*goals)) == sum(map(len, goals)) > 5


def test_only_the_users_own_key_goes_to_its_server(users, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("PAIR_UPSTREAM_KEY", "for-the-agent")
    users().start([0])
    monkeypatch.setenv("PAIR_USER_KEY", "for-the-user")
    users().start([0])
    assert server.keys == ["Bearer none", "Bearer for-the-user"]
