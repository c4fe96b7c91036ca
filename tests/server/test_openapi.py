"""The OpenAPI document is true, and nothing that it suggests makes the server fail."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings, strategies
from schemathesis.checks import not_a_server_error

from tests.support.checkpoints import scripted_model
from tests.support.servers import BODIES, PIECES, live_server


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    with live_server(scripted_model(tmp_path_factory.mktemp("short"), PIECES, context=512)) as live:
        yield schemathesis.openapi.from_url(f"{live.url}/openapi.json")


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize(
    ("method", "path"),
    [*(("POST", path) for path in (*BODIES, "/tokenize")), ("GET", "/")],
)
@given(data=strategies.data())
@settings(
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
def test_no_request_gives_a_500(document, method, path, mode, data):
    case = data.draw(document[path][method].as_strategy(generation_mode=mode))
    case.call_and_validate(checks=[not_a_server_error])


def test_every_example_is_answered(server):
    paths = server.get("/openapi.json").json()["paths"]
    bodies = {path: each["post"]["requestBody"] for path, each in paths.items() if "post" in each}
    assert len(bodies) == 9
    for path, body in bodies.items():
        assert server.post(path, json=body["content"]["application/json"]["example"]).status_code == 200
