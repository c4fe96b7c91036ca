import pytest

from conversation import EndpointHandler
from tests.support.checkpoints import scripted_model, tiny_model


@pytest.fixture(scope="session", params=["fused", "transformers"])
def engine(request):
    return request.param


@pytest.fixture
def scripted(tmp_path):
    """Makes a handler whose model answers with these pieces."""
    handlers = []

    def make(pieces, settings=None, **model):
        folder = scripted_model(tmp_path / str(len(handlers)), pieces, **model)
        handlers.append(EndpointHandler(folder, **(settings or {})))
        return handlers[-1]

    yield make
    for handler in handlers:
        handler.close()


@pytest.fixture(scope="session")
def handler(tmp_path_factory):
    """It always answers `Rest well.`"""
    handler = EndpointHandler(scripted_model(tmp_path_factory.mktemp("model"), [" Rest", " well."]))
    yield handler
    handler.close()


@pytest.fixture(scope="session")
def random_folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("random"))


@pytest.fixture(scope="session")
def random_handler(random_folder, engine):
    handler = EndpointHandler(
        random_folder, engine=engine, quantization="none", persona="none", max_new_tokens=12
    )
    yield handler
    handler.close()
