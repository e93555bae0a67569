from pair_agent import load_logs
from pair_agent.envs.load import logged_prefixes


def test_an_episode_is_one_turn_after_a_prefix_of_its_own_split(desk):
    logs = load_logs(desk(60))
    env = logged_prefixes(logs)
    for split in ("train", "validation", "test"):
        members = [dialogue for dialogue, own in zip(logs, logs.splits, strict=True) if own == split]
        prefixes = {dialogue.messages[:action] for dialogue in members for action in dialogue.actions}
        episodes = env.start(range(20), split)
        assert len({tuple(episode.messages) for episode in episodes} & prefixes) > 10
        assert all(tuple(episode.messages) in prefixes for episode in episodes)
        env.step(episodes, ["Hello"] * 20)
        assert all(episode.done for episode in episodes)
    assert not env.judged
