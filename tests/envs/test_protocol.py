import pytest

from pair_agent import PairError
from pair_agent.envs.agents import play
from pair_agent.envs.booking import Booking
from pair_agent.envs.load import load_environment
from pair_agent.envs.protocol import Episode, play_episodes

OWN = """
from dataclasses import dataclass

@dataclass
class Echo:
    seed: int
    split: str
    done = False

    def __post_init__(self):
        self.messages = [{"role": "user", "content": f"Say {self.split}"}]

    def step(self, reply):
        self.messages.append({"role": "assistant", "content": reply, "reward": -0.1})
        self.done, self.success = True, reply == self.split

class Deaf(Echo):
    def step(self, reply):
        self.messages.append({"role": "user", "content": "What?"})

class Vague(Echo):
    def step(self, reply):
        super().step(reply)
        self.success = "yes"

class Moody(Echo):
    measures = {"mood": "fine"}

class Over(Echo):
    done = True

class Empty:
    def __init__(self, seed): ...

class Seedless: ...
"""


@pytest.fixture(autouse=True)
def own(tmp_path, monkeypatch):
    (tmp_path / "own_desk.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # so that sys.path is put back


@pytest.mark.parametrize("name", ["own_desk.py:Echo", "own_desk:Echo"])
def test_ones_own_class_plays_by_its_import_path(name):
    env = load_environment(name)
    episodes = env.start([1, 2], "validation")
    assert episodes[0].success == 0  # until it has an outcome
    env.step(episodes, ["validation", "no"])
    assert [episode.dialogue().outcome for episode in episodes] == [1, 0]
    assert episodes[0].messages[1].reward == -0.1


def test_equal_seeds_give_equal_users_and_no_seed_is_in_two_splits():
    env, seeds = load_environment("hotels"), [0, 1, 2**29 + 5, 2**30 + 6]
    assert [each.source.goal for each in env.start(seeds)] == [each.source.goal for each in env.start(seeds)]
    assert len({each.seed for split in ("train", "validation", "test") for each in env.start(seeds, split)}) == 12


def test_the_simulator_goes_by_name_and_gives_its_measures():
    (episode,) = load_environment("flights-unseen").start([0])
    assert (episode.source.domain, episode.source.unseen) == ("flights", True)
    episode.step("When do you fly?")
    episode.step("When do you fly?")
    assert episode.measures == {"satisfaction": 0, "redundant_questions": 1, "wrong_confirmations": 0}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own_desk.py:Deaf", "must first append the reply"),
        ("own_desk.py:Vague", "must be a bool or a number"),
        ("own_desk.py:Moody", "has `mood` 'fine'"),
        ("own_desk.py:Over", "done before the agent's first turn"),
        ("own_desk.py:Empty", "has no `messages`"),
        ("own_desk.py:Seedless", "must take a seed"),
        ("own_desk.py:Nobody", "no class or function 'Nobody'"),
        ("missing.py:Echo", "Cannot import missing.py"),
        ("missing.module:Echo", "Cannot import missing.module"),
        (":Echo", "not of the form"),
        ("own_desk.py", "There is no environment"),
        ("missing.yaml", "Cannot read"),
    ],
)
def test_a_faulty_environment_is_told_its_fault(name, message):
    with pytest.raises(PairError, match=message):
        (episode,) = load_environment(name).start([0])
        episode.step("Hello")
        _ = episode.success, episode.measures


def test_a_wrapper_passes_on_success_and_an_error_inside_it_is_not_hidden():
    class Wrapper:
        def __getattr__(self, name):
            return getattr(booking, name)

    class Broken:
        success = property(lambda self: booking.no_such_field)
        done, step = False, None

    booking = Booking(0)
    Broken.messages, episode = booking.messages, Episode("wrapped", 0, Wrapper())
    play([booking], "oracle")
    assert episode.success == 1
    with pytest.raises(AttributeError, match="no_such_field"):
        _ = Episode("broken", 0, Broken()).success


def test_an_episode_stops_at_its_end_at_the_limit_or_when_the_agent_has_no_reply():
    replies = {0: "Goodbye.", 1: "One moment.", 2: None}
    bookings = [Booking(seed) for seed in replies]
    assert play_episodes(bookings, lambda active: [replies[each.seed] for each in active], max_turns=3) == [1, 3, 0]
    assert [len(booking.messages) for booking in bookings] == [3, 7, 1]


@pytest.mark.parametrize(
    ("tools", "kind"),
    [({"track": len}, str), ({"name": len}, str), ([len], str), (["track"], str), ([{"name": "track"}], dict)],
)
def test_only_a_class_whose_tools_are_named_schemas_is_given_messages(tools, kind):
    class Desk:
        messages, done = ({"role": "user", "content": "Hi"},), False

        def step(self, reply):
            self.reply = reply
            self.messages += ({"role": "assistant", "content": "Hello"},)

    Desk.tools = tools
    (episode := Episode("desk", 0, Desk())).step("Hello")
    assert type(episode.source.reply) is kind and bool(episode.tools) == (kind is dict)
