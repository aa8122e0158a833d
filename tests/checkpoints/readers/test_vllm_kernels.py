"""The rules for each scheme and GPU. .ci/vllm holds these answers against vLLM itself."""

import pytest
from checkpoint_cases import group_of

from dtype_bridge import Scheme
from dtype_bridge.checkpoints.readers.vllm_kernels import Use, failure_of, is_w4a8_fp8

# The first and last compute capability of each family, as well as the usual GPUs.
FAMILIES = {"old": [800, 890, 899], "hopper": [900, 999], "b200": [1000, 1199], "rtx": [1200, 1210]}
EVERYWHERE = "old hopper b200 rtx"
INT4_ROW = Scheme("int4", -1)
AFFINE4 = Scheme("int4", 128, zero_point=True)


def failures(group, is_expert=False, hidden_size=384, is_float16=False):
    """Returns the failure on each family that has one."""
    by_family = {}
    for family, capabilities in FAMILIES.items():
        (failure,) = {
            failure_of(Use(group, is_expert, hidden_size, is_float16, each))
            for each in capabilities
        }
        if failure:
            by_family[family] = failure
    return by_family


def assert_fails(found, families, words):
    assert " ".join(found) == families
    assert all(words in failure for failure in found.values()), found


@pytest.mark.parametrize(
    ("group", "families", "words"),
    [
        (("nvfp4",), "", ""),
        (("nvfp4", "nvfp4", True), "", ""),
        (("nvfp4", "fp8"), EVERYWHERE, "Use nvfp4 inputs"),
        (("fp8_block",), "", ""),
        (("fp8_block", "fp8_group"), "", ""),
        (("fp8_block", "fp8", True), EVERYWHERE, "Use fp8_group inputs"),
        (("fp8_block", "int8_row"), EVERYWHERE, "Use fp8_group inputs"),
        ((Scheme("e4m3", (64, 128)),), EVERYWHERE, "every FP8 block for 128 x 128"),
        ((Scheme("e4m3", (128, 256)),), EVERYWHERE, "every FP8 block for 128 x 128"),
        (("fp8",), "", ""),
        (("fp8_row", "fp8", True), "", ""),
        (("fp8_group",), EVERYWHERE, "load fp8_group weights with unquantized inputs. Use fp8_row"),
        (("fp8", "int8", True), EVERYWHERE, "load fp8 weights with static int8 inputs"),
        (("int8_row",), "", ""),
        ((AFFINE4,), "", ""),
        ((Scheme("int8", 64, zero_point=True),), "", ""),
        (("int8",), EVERYWHERE, "Use int8_row or int4_group"),
        (("int8_row", "int8_row"), "b200 rtx", "no int8 product"),
        (("int8", "uint8", True), "b200 rtx", "no int8 product"),
        (("int8_row", "int8"), EVERYWHERE, "does not load"),
        (("int8_row", "int8_row", True), EVERYWHERE, "does not load"),
        (("int8_row", "fp8_row"), EVERYWHERE, "does not load"),
        (("uint8", "int8_row"), EVERYWHERE, "does not load"),
        ((Scheme("int8", 128), "int8_row"), EVERYWHERE, "does not load"),
        ((Scheme("int2", 128), "int8_row"), EVERYWHERE, "does not load"),
        (("int4_group", "int8_row"), "", ""),
        (("int4_group", "int8", True), EVERYWHERE, "does not load"),
        ((Scheme("int4"), "int8_row"), EVERYWHERE, "does not load"),
        (("int4_group", "fp8_row"), "old b200 rtx", "does not load"),
        ((Scheme("int4", 64), "fp8_row"), EVERYWHERE, "does not load"),
        ((Scheme("int4", 256), "fp8_row"), EVERYWHERE, "does not load"),
        ((AFFINE4, "fp8_row"), EVERYWHERE, "does not load"),
        (("mxfp8",), "b200 rtx", "quantizes the inputs of mxfp8 weights"),
        (("mxfp8", "mxfp8"), "", ""),
        (("mxfp4", "mxfp8"), "", ""),
        (("mxfp4", "mxfp4"), "rtx", "that this GPU lacks"),
    ],
    ids=str,
)
def test_dense_layers(group, families, words):
    assert_fails(failures(group_of(*group)), families, words)


@pytest.mark.parametrize(
    ("inputs", "static", "on_hopper"),
    [
        (None, False, True),
        ("fp8", False, False),
        ("fp8_row", True, False),
        ("int8_row", False, False),
    ],
)
def test_mxfp4_quantizes_its_inputs_further_unless_they_are_dynamic_fp8_in_blocks(
    inputs, static, on_hopper
):
    found = failures(group_of("mxfp4", inputs, static))
    assert ("to FP8" in found.pop("hopper", "")) == on_hopper
    assert "to FP4" in found.pop("b200") and "GPU lacks" in found.pop("rtx") and not found


@pytest.mark.parametrize(
    ("group", "families", "words"),
    [
        (("fp8", "fp8", True), "", ""),
        (("fp8_row", "fp8_row"), "", ""),
        (("fp8_block", "fp8_group"), "", ""),
        (
            ("fp8_row",),
            EVERYWHERE,
            "fp8_row experts with unquantized inputs. Use fp8_row with fp8_row inputs, or int4",
        ),
        (("fp8_row", "fp8", True), EVERYWHERE, "or int4_group with unquantized ones"),
        (("fp8", "fp8_row"), EVERYWHERE, "or int4_group with unquantized ones"),
        (("fp8_group", "fp8_group"), EVERYWHERE, "or nvfp4"),
        (("int8_row", "int8_row"), "", ""),
        (("int8_row", "int8", True), EVERYWHERE, "Use int4_group with unquantized inputs"),
        (("int4_group", "int8_row"), EVERYWHERE, "Use int4_group with unquantized inputs"),
        (("int8", "int8_row"), EVERYWHERE, "int8 in groups"),
        (("int8",), EVERYWHERE, "int8 in groups"),
        (("int4_group", "fp8_row"), "", ""),
        (("int4_group",), "", ""),
        ((AFFINE4,), "", ""),
        ((Scheme("int8", 64),), "", ""),
        (("int8_row",), "hopper", "does not start"),
        ((Scheme("int4", -1, zero_point=True),), "", ""),
        ((Scheme("int8", 64, zero_point=True),), EVERYWHERE, "does not start"),
        (("mxfp8",), "b200", "quantizes the inputs"),
        (("mxfp4",), "", ""),
        (("nvfp4",), "", ""),
    ],
    ids=str,
)
def test_experts(group, families, words):
    assert_fails(failures(group_of(*group), is_expert=True), families, words)


@pytest.mark.parametrize("hidden_size", [64, 127, 129, 192])
def test_experts_by_row_need_a_hidden_size_in_whole_tiles_of_128(hidden_size):
    assert_fails(failures(group_of(INT4_ROW), True, hidden_size), EVERYWHERE, "does not start")
    assert not failures(group_of("int4_group"), True, hidden_size)


@pytest.mark.parametrize(
    ("group", "is_expert", "families"),
    [
        (("nvfp4",), False, "b200"), (("nvfp4", "nvfp4"), False, ""), (("nvfp4",), True, ""),
        (("mxfp4",), True, "old b200 rtx"), (("mxfp4", "mxfp4"), True, "old"),
        (("mxfp4", "mxfp8"), True, "old"), (("mxfp8", "mxfp8"), True, "old rtx"),
        (("mxfp8", "mxfp8"), False, "old"), (("mxfp4",), False, "old"),
        (("mxfp4", "mxfp4"), False, "old"), (("mxfp4", "mxfp8"), False, ""),
        (("fp8", "fp8"), True, ""), (("int4_group",), True, ""), (("fp8",), False, ""),
    ],
    ids=str,
)  # fmt: skip
def test_some_kernels_exist_only_for_bfloat16(group, is_expert, families):
    found = failures(group_of(*group), is_expert, is_float16=True)
    assert (
        " ".join(name for name, failure in found.items() if "--dtype bfloat16" in failure)
        == families
    )


@pytest.mark.parametrize(
    ("weights", "inputs", "expected"),
    [
        (Scheme("int4", 64), "fp8_row", True), (INT4_ROW, "fp8_row", False),
        (Scheme("int4"), "fp8_row", False), (Scheme("int4", (4, 4)), "fp8_row", False),
        (Scheme("int8", 64), "fp8_row", False), (Scheme("int2", 64), "fp8_row", False),
        ("int4_group", "fp8", False),
    ],
)  # fmt: skip
def test_w4a8_is_int4_in_groups_with_fp8_rows(weights, inputs, expected):
    assert is_w4a8_fp8(group_of(weights, inputs)) == expected
