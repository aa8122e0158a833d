import copy
from types import SimpleNamespace

import pytest
import torch
from networks import Function
from small_runs import bars_of, runner_of, small_llama
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge.models.calibration import blockwise
from dtype_bridge.models.calibration.runner import Observer


class Block(nn.Linear):
    def forward(self, x):
        self.calls.append(self.name)
        return super().forward(x).tanh()


def in_order(self, x, path=(0, 1, 2)):
    x = self.first(x) * self.gain
    for index in path:
        x = self.blocks[index](x)
    return self.head(x)


def network(forward=in_order):
    """Each block has 120 bytes, and all else 120 + 72 + 4 + 8. `calls` gets the blocks that run."""
    blocks = nn.ModuleList(Block(5, 5) for _ in range(3))
    layers = {"first": nn.Linear(5, 5), "blocks": blocks, "head": nn.Linear(5, 3)}
    model = Function(forward, **layers, _no_split_modules=["Block"], calls=[])
    model.register_buffer("gain", torch.tensor(3.0))
    model.register_buffer("steps", torch.tensor(7))
    for index, block in enumerate(blocks):
        block.calls, block.name = model.calls, index
    return model


def on_meta(model, samples):
    """Returns the model's twin on the meta device, and the stages that fill it."""
    blanks = {id(x): nn.Parameter(x.to("meta")) for x in model.parameters()}
    saved = [x for name, x in model.named_buffers() if name in model.state_dict()]
    twin = copy.deepcopy(model, blanks | {id(x): x.to("meta") for x in saved})
    source = SimpleNamespace(read=model.state_dict().__getitem__)
    return twin, blockwise.BlockwiseModel(
        twin, source, samples, torch.device("cpu"), False
    ).stages()


def samples_on(*paths):
    return [{"x": torch.randn(2 + n, 5), "path": path} for n, path in enumerate(paths)]


def inputs_to(name, runner):
    seen, observer = [], Observer()
    observer.modules = [name]
    observer.before_module = lambda call: seen.append(call.args[0].clone())
    runner.run([observer])
    return seen


@pytest.mark.parametrize("paths", [[(0, 1, 2)] * 3, [(2, 0)] * 2, [(0, 2), (0, 1, 2)]])
def test_each_stage_sees_the_inputs_of_the_whole_model_with_only_its_block_loaded(paths):
    model, samples = network(), samples_on(*paths)
    twin, stages = on_meta(model, samples)
    names = []
    for stage in stages:
        names.append(stage.name)
        layer = stage.name or "head"
        assert_close(inputs_to(layer, stage.runner), inputs_to(layer, runner_of(model, samples)))
        loaded = [f"blocks.{n}" for n in range(3) if not twin.blocks[n].weight.isnan().all()]
        assert loaded == ([stage.name] if stage.name else [])
        assert stage.modules == ({stage.name} if stage.name else {"", "first", "blocks", "head"})
    assert names == [*[f"blocks.{n}" for n in paths[-1]], ""]
    assert (
        twin.head.weight.isnan().all() and twin.steps == 0 and twin.head.weight.stride() == (0, 0)
    )
    assert not any("forward" in vars(block) or block.weight.requires_grad for block in twin.blocks)


@pytest.mark.parametrize(("announces", "runs"), [(True, 2), (False, 4)])
def test_the_last_pass_of_a_stage_keeps_its_outputs_for_the_next(announces, runs, monkeypatch):
    bars = bars_of(blockwise, monkeypatch)
    twin, stages = on_meta(network(), samples_on((0, 1, 2), (0, 1, 2)))
    for stage in stages:
        if announces:
            stage.before_last_pass()
        stage.runner.run([])
    assert twin.calls == [0, 1, 2] + [0] * runs + [1] * runs + [2] * runs
    assert bars == [(4, 3)]


def test_a_run_gives_the_current_blocks_result_and_at_last_the_models_output():
    model, samples = network(), samples_on((0, 1), ())[::-1]
    samples[0]["x"] = samples[1]["x"][:1]
    _, stages = on_meta(model, samples)
    first = next(stages).runner
    assert first.batches.run(first.survey.model, 0) is None
    expected = model.blocks[0](model.first(samples[1]["x"]) * 3)
    assert_close(first.batches.run(first.survey.model, 1).output, expected)
    next(stages)
    rest = next(stages).runner
    assert_close(rest.batches.run(rest.survey.model, 1), model(**samples[1]))


def test_the_largest_sample_of_each_kind_finds_the_blocks():
    def forward(self, x, image=None):
        return in_order(self, x, path=(1, 2) if image is None else (0, 1, 2))

    seen = []
    model = network(lambda self, x, **more: seen.append(len(x)) or forward(self, x, **more))
    samples = [{"x": torch.ones(rows, 5)} for rows in (3, 7, 4)] + [
        {"x": torch.ones(2, 5), "image": 1}
    ]
    stages = on_meta(model, samples)[1]
    assert next(stages).name == "blocks.0" and sorted(seen) == [2, 7]


def test_a_block_that_is_called_twice_stays_with_the_rest():
    *blocks, rest = on_meta(network(), samples_on((0, 1, 1, 2)))[1]
    assert [stage.name for stage in blocks] == [
        "blocks.0",
        "blocks.2",
    ] and "blocks.1" in rest.modules


def test_a_weight_that_blocks_share_is_loaded_throughout():
    model = network()
    model.blocks[2].weight = model.blocks[0].weight
    twin, stages = on_meta(model, samples_on((0, 1, 2)))
    assert [torch.equal(twin.blocks[2].weight, model.blocks[0].weight) for _ in stages] == [
        True
    ] * 4


@pytest.mark.parametrize(
    ("other", "block"), [((0, 0, 1), 0), ((1, 0), 0), ((0, 1, 2), 2), ((2, 0), 2)]
)
def test_samples_that_take_different_ways_are_refused(other, block):
    with pytest.raises(db.ArgumentError, match=f"different ways to blocks.[{block}1], "):
        for stage in on_meta(network(), samples_on(other, (0, 1)))[1]:
            stage.runner.run([])


def test_a_model_that_writes_to_its_blocks_weights_is_loaded_whole():
    def forward(self, x, path):
        self.blocks[1].weight.div_(2)
        return in_order(self, x)

    with pytest.warns(UserWarning, match="so it is loaded whole") as caught:
        (stage,) = on_meta(network(forward), samples_on(()))[1]
    assert "blocks.1" in stage.modules and caught[0].filename == blockwise.__file__


def test_any_other_error_of_the_model_is_raised():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        next(on_meta(network(), [{"x": torch.ones(2, 4)}])[1])


@pytest.mark.parametrize(
    ("least", "expected"), [(0, [480, 25.5]), (100, [480, 100]), (500, [500] * 2)]
)
def test_a_block_may_hold_four_times_its_bytes_and_the_rest_an_eighth(least, expected, monkeypatch):
    monkeypatch.setattr(blockwise, "MIN_SPARE_BYTES", least)
    assert [stage.spare_bytes for stage in on_meta(network(), samples_on((1,)))[1]] == expected


def test_a_language_model_gets_its_rotary_frequencies_back():
    model, samples = small_llama(tied=False), [{"input_ids": torch.randint(96, (1, 7))}]
    with torch.device("meta"):
        twin = small_llama(tied=False)
    source = SimpleNamespace(read=model.state_dict().__getitem__)
    stages = blockwise.BlockwiseModel(twin, source, samples, torch.device("cpu"), False).stages()
    seen = [inputs_to("lm_head", stage.runner) for stage in stages]
    assert_close(seen, [[], [], inputs_to("lm_head", runner_of(model, samples))])
