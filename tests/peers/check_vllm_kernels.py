"""vLLM's own choice of kernels, for each GPU, against `verify`. .ci/vllm runs these."""

import json
import os
import subprocess
import sys
import warnings
from typing import NamedTuple

import pytest
import torch
import transformers as tf
from helpers import ROOT

from dtype_bridge import Scheme, checkpoints, models
from dtype_bridge.checkpoints import serving

CAPABILITIES = {"a100": 80, "l40s": 89, "h100": 90, "b200": 100, "rtx5090": 120}
PRESETS = "fp8", "fp8_row", "fp8_block", "fp8_group", "int8", "int8_row", "mxfp8", "mxfp4", "nvfp4"
WEIGHTS = [
    *PRESETS,
    Scheme("e4m3", (64, 64)),
    *[Scheme("int4", size) for size in (-1, 16, 32, 64, 128, 256)],
    *[Scheme("int8", size) for size in (32, 128)],
    *[
        Scheme(element, size, zero_point=True)
        for element in ("uint4", "uint8")
        for size in (-1, 128)
    ],
]
DYNAMIC = [
    *[(weights, None) for weights in WEIGHTS],
    *[(both, both) for both in ("fp8", "fp8_row", "int8_row", "mxfp8", "mxfp4")],
    ("fp8_block", "fp8_group"),
    (Scheme("e4m3", (64, 64)), "fp8_group"),
    ("fp8_row", "fp8"),
    ("fp8", "fp8_row"),
    ("int8", "int8_row"),
    ("int4_group", "int8_row"),
    ("int4_group", "fp8_row"),
    ("mxfp4", "mxfp8"),
]
STATIC = [
    ("fp8", "fp8"),
    ("fp8_row", "fp8"),
    ("int8_row", "int8"),
    ("int8_row", "uint8"),
    ("nvfp4", "nvfp4"),
]


class Deployment(NamedTuple):
    dtype: torch.dtype = torch.bfloat16
    hidden_size: int = 512
    intermediate_size: int = 512
    tensor_parallel: int = 1


DEPLOYMENTS = [
    Deployment(),
    Deployment(dtype=torch.float16),
    Deployment(hidden_size=576, intermediate_size=1536),
    Deployment(intermediate_size=160),
    Deployment(tensor_parallel=2),
    Deployment(intermediate_size=384, tensor_parallel=2),
]


class Case(NamedTuple):
    folder: str
    deployment: Deployment
    weights: object
    inputs: object


def tiny(family, deployment):
    heads = deployment.hidden_size // 64
    config = tf.AutoConfig.for_model(
        family, vocab_size=256, num_hidden_layers=1, head_dim=64, num_attention_heads=heads,
        num_key_value_heads=heads, hidden_size=deployment.hidden_size, num_experts=2,
        intermediate_size=deployment.intermediate_size, num_experts_per_tok=2,
        moe_intermediate_size=deployment.intermediate_size,
    )  # fmt: skip
    return tf.AutoModelForCausalLM.from_config(config, dtype=deployment.dtype).eval()


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Every scheme in every deployment, for dense layers and for experts."""
    root, written = tmp_path_factory.mktemp("schemes"), []
    schemes = [(*pair, False) for pair in DYNAMIC] + [(*pair, True) for pair in STATIC]
    for family, skip in ("llama", ["lm_head"]), ("qwen3_moe", ["lm_head", "self_attn"]):
        for deployment in DEPLOYMENTS:
            for weights, inputs, is_static in schemes:
                model, folder = tiny(family, deployment), root / f"{family}-{len(written)}"
                plan = models.plan(model, weights, activations=inputs, skip=skip)
                if is_static:
                    plan = models.calibrate(model, plan, [torch.arange(64)[None]], operators=False)
                with warnings.catch_warnings(action="ignore"):
                    try:
                        checkpoints.save(models.convert(model, plan), folder)
                    except checkpoints.CheckpointError as error:
                        assert "whole groups" in str(error)
                        continue
                written.append(Case(str(folder), deployment, weights, inputs))
    return written


@pytest.fixture(scope="module")
def our_causes(cases):
    return [serving.causes_in(case.folder, [], case.deployment.tensor_parallel) for case in cases]


def built_by_vllm(gpu, options):
    program = [sys.executable, ROOT / "tests/support/vllm_on_gpu.py", str(CAPABILITIES[gpu])]
    environment = os.environ | {"LD_LIBRARY_PATH": ""}  # With a libcuda, DeepGEMM's import crashes.
    done = subprocess.run(
        program, input=json.dumps(options), capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def fails_once_chosen(kernel, executed_inputs, case, gpu):
    """What a kernel does after it is chosen is native code, so this comes from reading that."""
    is_mx = case.weights in ("mxfp4", "mxfp8")
    if kernel.startswith("CutlassInt8"):
        return CAPABILITIES[gpu] >= 100
    if isinstance(case.weights, Scheme) and case.weights.block == (64, 64):
        return True
    if kernel == "FlashInferMxFp4LinearKernel" and gpu == "rtx5090":
        return True
    if is_mx and case.inputs is None and (executed_inputs or kernel.startswith("TrtLlmFp8")):
        return True  # It quantizes inputs that were to stay as they are.
    needs_bfloat16 = (is_mx and "Marlin" in kernel) or "W4A16" in kernel
    needs_bfloat16 |= kernel.startswith("TrtLlmMxfp4") and case.inputs is None
    return needs_bfloat16 and case.deployment.dtype == torch.float16


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("gpu", CAPABILITIES)
def test_our_rules_give_vllms_own_answer(cases, our_causes, gpu):
    options = [
        {"folder": case.folder, "tensor_parallel": case.deployment.tensor_parallel}
        for case in cases
    ]
    disagreements = []
    for case, causes, theirs in zip(cases, our_causes, built_by_vllm(gpu, options), strict=True):
        kernels = theirs.get("kernels", {}).items()
        fails = "error" in theirs or any(fails_once_chosen(*each, case, gpu) for each in kernels)
        if fails != (causes[gpu] is not None):
            disagreements.append(f"{case}: {causes[gpu]} {theirs}")
    assert not disagreements, "\n".join(disagreements)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("gpu", ["h100", "b200", "rtx5090"])
def test_weight_only_mxfp4_runs_as_it_is_meant_once_it_is_restated_in_nvfp4(tmp_path, gpu):
    checkpoints.save(models.convert(tiny("llama", Deployment()), "mxfp4"), tmp_path / "mxfp4")
    checkpoints.convert(tmp_path / "mxfp4", tmp_path / "nvfp4", "nvfp4")
    before, after = checkpoints.open(tmp_path / "mxfp4"), checkpoints.open(tmp_path / "nvfp4")
    for name in before._quantized:
        assert torch.equal(before[name].dequantize(), after[name].dequantize())
    no_input_scheme = {"quantization_config": {"linear": {"activation": None}}}
    options = [
        {"folder": str(tmp_path / "nvfp4")},
        {"folder": str(tmp_path / "mxfp4")} | no_input_scheme,
    ]
    restated, overridden = built_by_vllm(gpu, options)
    assert all(
        "W4A16" in name or "Marlin" in name or "Humming" in name for name in restated["kernels"]
    )
    assert list(overridden["kernels"].values()) == [None]
