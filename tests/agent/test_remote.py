import openai
import pytest

from pair_agent import PairError
from pair_agent.agent.config import GeneratorConfig
from pair_agent.agent.remote import OpenAIGenerator, UpstreamError

HELLO = [{"role": "user", "content": "Hello"}]


def remote(upstream, **settings):
    return OpenAIGenerator("m", upstream.url, **{"retries": 0} | settings)


@pytest.mark.parametrize(("most", "asked"), [(99, [4]), (2, [4, None, None]), (1, [4, None, None, None])])
def test_missing_choices_are_topped_up_and_their_usage_summed(upstream, most, asked):
    upstream.replies, upstream.most = list("abcd"), most
    draw = remote(upstream).generate(HELLO, 4)
    assert sorted(draw.texts) == list("abcd")
    assert [body.get("n") for body in upstream.bodies] == asked
    assert draw.usage["total_tokens"] == 13 * len(asked)
    assert draw.usage["prompt_tokens_details"] == {"cached_tokens": 2 * len(asked)}


@pytest.mark.parametrize("trait", [{"most": 1}, {"refuses_n": True}])
def test_a_server_that_gives_one_choice_is_asked_for_n_only_once(upstream, trait):
    vars(upstream).update(trait)
    generator = remote(upstream)
    assert [len(generator.generate(HELLO, 3).texts) for _ in range(2)] == [3, 3]
    assert sum("n" in body for body in upstream.bodies) == 1


def test_top_ups_get_seeds_of_their_own_and_other_options_pass_through(upstream):
    upstream.most = 1
    remote(upstream, top_k=5, preamble=[{"role": "system", "content": "Be brief"}]).generate(HELLO, 3, seed=7)
    assert sorted(body["seed"] for body in upstream.bodies) == [7, 8, 9]
    assert all(body["top_k"] == 5 and body["messages"][1:] == HELLO for body in upstream.bodies)


def test_temperature_zero_pays_for_one_sample(upstream):
    assert remote(upstream).generate(HELLO, 8, temperature=0).texts == ["Hello."]
    assert len(upstream.bodies) == 1


def test_a_failed_top_up_leaves_the_other_samples(upstream, caplog):
    upstream.most, upstream.faults = 1, [None, (500, {})]
    assert len(remote(upstream).generate(HELLO, 4).texts) == 3
    assert "1 of 4 samples are missing" in caplog.text


def test_passing_faults_are_retried(upstream):
    upstream.faults = [(429, {}), (500, {})]
    assert remote(upstream, retries=2).generate(HELLO).texts == ["Hello."]


def test_a_request_that_is_bad_in_itself_fails_with_the_servers_reason(upstream):
    upstream.faults = [(400, {"error": {"message": "too long for sk-secret"}})] * 2
    with pytest.raises(UpstreamError, match=r"refused the request \(400\): too long for \[key\]"):
        remote(upstream, api_key="sk-secret").generate(HELLO, 4)


def test_openais_key_is_not_sent_to_other_servers(upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-openai")
    remote(upstream).generate(HELLO)
    monkeypatch.setenv("PAIR_UPSTREAM_KEY", "sk-upstream")
    remote(upstream).generate(HELLO)
    OpenAIGenerator("m", client=openai.OpenAI(base_url=upstream.url, api_key="sk-own")).generate(HELLO)
    assert upstream.keys == ["Bearer none", "Bearer sk-upstream", "Bearer sk-own"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"upstream": "localhost:1/v1", "llm": "m"}, "must be a URL"),
        ({"upstream": "http://me:secret@localhost/v1", "llm": "m"}, "no password"),
        ({"upstream": "http://localhost/v1"}, "needs --llm"),
        ({"adapter": "folder"}, "needs a local --llm"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(PairError, match=cause) as caught:
        GeneratorConfig(**settings)
    assert "secret" not in str(caught.value)
