"""Bad input gets a 4xx in its protocol's own shape, which names the cause and quotes nothing."""

import json
import logging

import pytest

from tests.support.servers import BODIES, HELLO, REPLY, wait_until

ROUTES = [*BODIES, "/tokenize"]
SECRET = "my-private-words"
TOO_LARGE = 8 * 2**20 + 1


def message_of(route, response, status=400):
    """Checks the protocol's status and shape on the way."""
    if route == "/v1/starcoder/generate":
        assert (response.status_code, response.headers["content-type"]) == (400, "text/plain; charset=utf-8")
        return response.text
    body = response.json()
    if route.startswith("/v1/"):
        assert (response.status_code, body["error"].keys()) == (status, {"message", "type", "param", "code"})
        return body["error"]["message"]
    if route == "/chat/completions":
        assert (response.status_code, body.keys()) == (status, {"error"})
    else:
        assert (response.status_code, body.keys()) == (
            {400: 422}.get(status, status),
            {"error", "error_type"},
        )
    return body["error"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (f'{{"inputs": "{SECRET}'.encode(), "not valid JSON"),
        (b"", "not valid JSON"),
        (b'{"inputs": "\xff"}', "UTF-8"),
        (b"7", "JSON object"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "nested deep"),
        (b"[" * 100_000, "nested too deep"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "number"),
    ],
    ids=["cut", "empty", "not UTF-8", "no object", "deep", "very deep", "long number"],
)
def test_malformed_json(server, route, body, cause):
    message = message_of(route, server.post(route, content=body))
    assert cause in message and SECRET not in message


@pytest.mark.parametrize("route", BODIES)
def test_a_wrong_type_names_its_field(server, route):
    (field,) = BODIES[route]
    message = message_of(route, server.post(route, json={field: {SECRET: 1}}))
    assert field in message and SECRET not in message


@pytest.mark.parametrize("route", ROUTES)
def test_an_oversized_body_is_refused_with_or_without_a_length(server, route):
    body = b" " * TOO_LARGE
    for content in (body, iter([body])):
        assert "max_request_bytes" in message_of(route, server.post(route, content=content), 413)


def test_a_promise_of_too_much_is_refused_before_it_is_sent(server):
    with server.raw_post("/", b"{", length=10**12) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("field", "value"), [("temperature", -1), ("temperature", "warm"), ("top_p", 1.5), ("max_tokens", -5)]
)
def test_sampling_errors_name_the_field(server, field, value):
    answer = server.post("/v1/chat/completions", json={"messages": HELLO, field: value})
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize("asked", [{"temperature": 0}, {"top_p": 1}, {"top_p": 0}, {"top_p": 1e-9}])
def test_sampling_edges_are_accepted(server, asked):
    answer = server.post("/v1/chat/completions", json={"messages": HELLO, **asked})
    assert answer.json()["choices"][0]["message"]["content"] == REPLY


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_bodies_as_windows_saves_them_and_half_a_character(server, encoding):
    body = json.dumps({"inputs": "Half: \ud83d"}, indent=1).replace("\n", "\r\n").encode(encoding)
    assert server.post("/", content=body).json()[0]["generated_text"] == REPLY


def test_unknown_routes_and_methods(server):
    assert "no such route" in message_of("/v1/", server.post("/v1/embeddings"), 404)
    answer = server.get("/generate")
    assert "method" in message_of("/generate", answer, 405)
    assert answer.headers["allow"] == "POST"
    assert server.get("/ui/..%2Fpage.py").status_code == server.get("/ui/nothing.js").status_code == 404


def test_one_log_line_a_request_and_no_user_text_anywhere(server, caplog, monkeypatch):
    def fail(*_):
        raise KeyError(SECRET)

    monkeypatch.setattr(server.chat, "tokenize", fail)
    with caplog.at_level(logging.INFO, "conversation"):
        server.post("/", json={"inputs": SECRET, SECRET: 1})
        server.get("/", params={"q": SECRET})
        server.get(f"/{SECRET}")
        server.get(f"/v1/models/{SECRET}")
        server.get(f"/ui/{SECRET}")
        fault = server.post("/tokenize", json={"inputs": SECRET})
        wait_until(lambda: "/tokenize 500" in caplog.text)
    lines = [record.message for record in caplog.records if record.levelno == logging.INFO]
    assert [" ".join(line.split()[1:3]) for line in lines[-6:]] == [
        "/ 200", "/ 200", "other 404", "/v1/models 200", "/ui 404", "/tokenize 500"
    ]  # fmt: skip
    assert "completion=4" in lines[-6] and "KeyError" in caplog.text
    assert SECRET not in caplog.text + fault.text + server.get("/metrics").text
