import torch
from networks import held_bytes, llama

from dtype_bridge import models


def test_a_70b_model_is_planned_on_the_meta_device_and_prints_folded():
    with torch.device("meta"):
        model = llama(False, 8192, intermediate_size=28672, num_hidden_layers=80).bfloat16()
    plan = models.plan(model, "nvfp4", skip=["lm_head"])
    values = 80 * 8192 * (4 * 8192 + 3 * 28672)
    saved = values * 2 - (values // 2 + values // 16 + 80 * 7 * 4)
    assert plan.nbytes == held_bytes(model) - saved
    assert "model.layers.{0-79}.mlp.up_proj (x80)" in str(plan)
    assert len(str(plan).splitlines()) == 12
