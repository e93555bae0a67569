import socket

import pytest

from tests.serve.test_reranking import BODY


def test_without_a_key_other_sites_pages_and_names_are_refused(serve):
    client = serve()
    own = str(client.base_url)
    for headers, status in [
        ({}, 200),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Origin": own}, 200),
        ({"Host": "rebound.example", "Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
    ]:
        assert client.post("/rerank", json=BODY, headers=headers).status_code == status, headers


def test_with_a_key_only_its_holders_get_in(serve):
    client, right = serve("sésame"), {"Authorization": "Bearer sésame".encode(), "Host": "pair.example"}
    for path in ("/rerank", "/v2/rerank", "/v1/chat/completions", "/v1/feedback"):
        for wrong in ("", "Bearer", "Bearer sesame", "Basic ==="):
            assert client.post(path, json=BODY, headers={"Authorization": wrong}).status_code == 401
    assert client.post("/rerank", json=BODY, headers=right).is_success
    assert client.post("/rerank", json=BODY, auth=("anyone", "sésame")).is_success
    assert client.get("/health").json() == {"status": "ok"}
    assert client.get("/health", headers=right).json()["scored"] == 2


@pytest.mark.parametrize(("command", "variable"), [("serve", "PAIR_API_KEY"), ("chat", "PAIR_PASSWORD")])
def test_a_command_stops_at_an_open_address_without_a_secret_or_a_taken_port(pair, monkeypatch, command, variable):
    monkeypatch.setenv(variable, "")
    for host in ("0.0.0.0", "::", ""):
        status, printed = pair(command, "model", "--host", host)
        assert status == 1 and variable in printed
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in pair(command, "model", "--port", taken.getsockname()[1])[1]


def test_a_proxy_setting_without_an_upstream_is_an_error(pair):
    assert "--min-fit is a setting of the proxy" in pair("serve", "model", "--min-fit", 0.5)[1]
