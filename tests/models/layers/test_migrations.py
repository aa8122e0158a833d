import pytest
import torch
from helpers import ROOT, python, sqnr
from torch import nn

from dtype_bridge import models

SAMPLES = ROOT / "tests/samples"


def network():
    convolutions = nn.Conv2d(4, 32, 2), nn.ConvTranspose2d(32, 4, 2, groups=2)
    linears = [nn.Linear(16, 32), *[nn.Linear(32, 32) for _ in range(3)], nn.Linear(32, 4)]
    model = nn.Sequential(*convolutions, nn.Flatten(), *linears)
    model[5].weight = model[4].weight
    return model.eval()


@pytest.fixture
def stored():
    """It has a tie, a rotation, zero points, swizzled and static scales, and a plain dtype."""
    return torch.load(SAMPLES / "model-v3.pt", weights_only=False)


@pytest.fixture
def plan(stored, tmp_path):
    (tmp_path / "plan.json").write_text(stored["plan"])
    return models.Plan.load(tmp_path / "plan.json")


def test_version_3_of_a_pickled_model(stored, plan):
    model = stored["model"]
    torch.testing.assert_close(model(stored["x"]), stored["y"])
    assert list(model.state_dict()) == list(models.convert(network(), plan).state_dict())
    assert sum(t.nbytes for t in (*model.parameters(), *model.buffers())) == plan.nbytes
    models.restore(model)
    assert model[5].weight is model[4].weight
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.slow
def test_a_new_process_finds_the_modules_that_a_pickle_names():
    python(f"import torch; torch.load('{SAMPLES}/model-v3.pt', weights_only=False)")


@pytest.mark.parametrize("assign", [False, True])
def test_version_4_of_a_state_dict(stored, plan, assign):
    with torch.device("meta" if assign else "cpu"):
        model = network()
    models.convert(model, plan).load_state_dict(stored["state"], assign=assign)
    torch.testing.assert_close(model(stored["x"]), stored["y"])


@pytest.mark.parametrize("options", [{}, {"activations": "nvfp4"}])
@pytest.mark.parametrize("scheme", ["nvfp4", "int4_group"])
def test_version_4_of_a_state_dict_of_another_plan_is_refused(stored, scheme, options):
    with pytest.raises(RuntimeError, match="Convert the model with the plan"):
        models.convert(network(), scheme, **options).load_state_dict(stored["state"], strict=False)


def test_version_5_of_a_state_dict_and_version_4_of_a_pickled_model(plan):
    stored = torch.load(SAMPLES / "model-v4.pt", weights_only=False)
    fresh = models.convert(network(), plan)
    fresh.load_state_dict(stored["state"])
    for model in stored["model"], fresh:
        torch.testing.assert_close(model(stored["x"]), stored["y"])
    stored["state"]._metadata["3"]["dtype_bridge_version"] += 1
    with pytest.raises(RuntimeError, match="3 was stored by a later dtype_bridge"):
        fresh.load_state_dict(stored["state"])


def test_a_pickled_model_in_quantization_aware_training_keeps_its_static_scales():
    stored = torch.load(SAMPLES / "aware-v1.pt", weights_only=False)
    torch.testing.assert_close(stored["model"](stored["x"]), stored["y"])


def test_a_folded_model_that_version_2_pickled_is_unfolded():
    stored = torch.load(ROOT / "tests/samples/folded-v2.pt", weights_only=False)
    model, x = stored["model"], stored["x"]
    assert sqnr(stored["y"], model(x)) > 35 and sqnr(stored["first"], model[0](x)) > 35
