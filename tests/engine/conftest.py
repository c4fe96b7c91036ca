import pytest

from conversation.engine.choice import load_engine
from conversation.engine.fused import FusedEngine
from conversation.engine.hf.engine import TransformersEngine
from conversation.engine.hf.load import load_model
from conversation.engine.interface import EngineOptions
from conversation.model.files import find_model
from conversation.model.load import load_fused
from tests.support.checkpoints import tiny_model


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """Equal replies need fp32, which is the CPU's compute type."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return find_model(str(tiny_model(tmp_path_factory.mktemp("llama"), context=1024)))


class Tap:
    """Stands before a model's forward. `before(call)` may raise, and `after(call, logits)` may spoil them."""

    def __init__(self, model, logits_of):
        self.calls = []
        self.before = self.after = lambda *_: None
        forward = model.forward

        def tapped(*arguments, **keywords):
            self.calls.append(arguments[0] if arguments else keywords["input_ids"])
            self.before(len(self.calls))
            output = forward(*arguments, **keywords)
            self.after(len(self.calls), logits_of(output))
            return output

        tapped.__wrapped__ = forward
        model.forward = tapped


@pytest.fixture
def start(llama):
    """Starts an engine in fp32: "fused", "overlapped" or "transformers". It has a `tap`."""
    engines = []

    def start(kind, files=llama, quantization="none", **settings):
        options = EngineOptions(quantization=quantization, **settings)
        if kind == "transformers":
            model = load_model(files, quantization == "int8")
            engine = TransformersEngine(model, files.context_length, options)
            engine.tap = Tap(model, lambda output: output.logits)
        else:
            model, _ = load_fused(files, quantize=quantization == "int8", threads=1)
            engine = FusedEngine(model, options, overlap=kind == "overlapped")
            engine.tap = Tap(model, lambda logits: logits)
        engines.append(engine)
        return engine

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture
def load():
    """`load_engine` from a folder or a Hub id."""
    engines = []

    def load(model, **settings):
        engines.append(load_engine(find_model(str(model)), EngineOptions(**settings)))
        return engines[-1]

    yield load
    for engine in engines:
        engine.close()
