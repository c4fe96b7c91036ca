import pytest

from tests.support.checkpoints import scripted_model, tiny_model
from tests.support.servers import PIECES, live_server


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("scripted"), PIECES, poison="~")


@pytest.fixture(scope="session")
def endless_folder(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("endless"), [" on", " and"], loop=True, context=8192)


@pytest.fixture(scope="session")
def server(scripted_folder):
    """Always answers `REPLY`, unless the prompt has a `~`, which gives NaN logits."""
    with live_server(scripted_folder) as live:
        yield live


@pytest.fixture(scope="session")
def random_server(tmp_path_factory):
    with live_server(tiny_model(tmp_path_factory.mktemp("random"), context=1024)) as live:
        yield live
