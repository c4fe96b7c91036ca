import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from conversation.errors import ModelError
from conversation.model import load
from conversation.model.cpu_model import CpuModel
from conversation.model.files import find_model
from conversation.model.spec import UnsupportedModelError
from conversation.model.torch_model import TorchModel
from conversation.model.weights import quantize
from tests.support.batches import Conversations, relative_error
from tests.support.checkpoints import tiny_model


@pytest.fixture
def folder(tmp_path):
    return tiny_model(tmp_path / "model")


def fused(folder, **options):
    return load.load_fused(find_model(str(folder)), quantize=True, threads=1, **options)


def logits(folder):
    model, _ = fused(folder)
    model.allocate(2, 1)
    return model.forward(Conversations([20], 256).feed([20]))


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def shard(folder, target):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(target, max_shard_size="40KB")
    return sorted(target.glob("*.safetensors"))


def test_the_default_is_the_tuned_model_and_progress_reaches_its_total(folder):
    seen = []
    model, warnings = fused(folder, progress=lambda done, total: seen.append(done / total))
    assert (type(model), warnings) == (CpuModel, ())
    assert seen == sorted(seen)
    assert seen[0] < seen[-1] == 1


def test_rounding_is_within_half_a_step_and_survives_a_row_of_zeros():
    weight = torch.cat([torch.randn(5, 40), torch.zeros(1, 40)])
    rounded = quantize(weight)
    assert rounded.weight.abs().amax(1).tolist() == [127] * 5 + [0]
    assert ((rounded.weight * rounded.scale[:, None] - weight).abs() <= rounded.scale[:, None] * 0.501).all()


def test_shards_load_like_one_file(folder, tmp_path):
    assert len(shard(folder, tmp_path / "shards")) > 2
    assert torch.equal(logits(tmp_path / "shards"), logits(folder))


def test_a_checkpoint_saved_by_bitsandbytes_loads(folder, tmp_path):
    import bitsandbytes

    model = AutoModelForCausalLM.from_pretrained(folder)
    for parent in list(model.model.layers.modules()):
        for name, linear in list(parent.named_children()):
            if isinstance(linear, torch.nn.Linear):
                rounded = bitsandbytes.nn.Linear8bitLt(
                    *linear.weight.shape[::-1], False, has_fp16_weights=False
                )
                rounded.load_state_dict(linear.state_dict())
                setattr(parent, name, rounded.to("cpu"))
    saved = tiny_model(tmp_path / "saved")
    save_file(model.state_dict(), saved / "model.safetensors")
    edit_config(saved, quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True})
    assert load_file(saved / "model.safetensors")["model.layers.0.mlp.up_proj.weight"].dtype == torch.int8
    assert relative_error(logits(saved), logits(folder)) < 0.03


def test_a_missing_shard_is_named(folder, tmp_path):
    lost = shard(folder, tmp_path / "shards")[1]
    lost.unlink()
    with pytest.raises(ModelError, match=lost.name):
        fused(tmp_path / "shards")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "damaged"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json of .* can't be read"),
        (lambda folder: edit_config(folder, intermediate_size=999), "where config.json says"),
        (
            lambda folder: edit_config(folder, num_hidden_layers=80, intermediate_size=10**8),
            "smaller `model`",
        ),
    ],
)
def test_a_broken_model_gets_one_sentence(folder, spoil, message):
    spoil(folder)
    with pytest.raises(ModelError, match=message) as raised:
        fused(folder)
    assert "\n" not in str(raised.value)
    assert not isinstance(raised.value, UnsupportedModelError)


def test_a_path_that_is_no_model_is_an_error(tmp_path):
    with pytest.raises(ModelError, match="neither a folder nor on the Hub"):
        find_model(str(tmp_path / "nothing"))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"hidden_act": "gelu"}, "activation"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised"),
    ],
)
def test_what_the_fused_model_would_get_wrong_is_left_to_transformers(folder, config, reason):
    edit_config(folder, **config)
    with pytest.raises(UnsupportedModelError, match=reason):
        fused(folder)


def crash(logits):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize("fault", [torch.neg, lambda logits: logits * torch.nan, crash])
def test_kernels_that_fail_their_check_give_way_to_the_reference(folder, monkeypatch, fault):
    forward = CpuModel.forward
    monkeypatch.setattr(CpuModel, "forward", lambda self, batch: fault(forward(self, batch)))
    model, warnings = fused(folder)
    assert type(model) is TorchModel
    assert "failed their check" in warnings[0]
