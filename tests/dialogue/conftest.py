import pytest

from tests.support.checkpoints import scripted_model
from tests.support.dialogues import DryRuns


@pytest.fixture(scope="session")
def dry_runs(tmp_path_factory):
    """Makes a model with these arguments of `scripted_model`, and gives its dry runs."""

    def make(settings=None, **model):
        folder = scripted_model(tmp_path_factory.mktemp("model"), ["x"], **model)
        return DryRuns(folder, **(settings or {}))

    return make
