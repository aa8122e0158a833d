"""The ranking, compiling and caching of plans: on a stand-in for cuDNN's list, and on its own."""

import itertools
import re
from unittest import mock

import cudnn
import dry_run
import pytest
import torch
from cases import BF16, meta

import dtype_bridge as db
from dtype_bridge.graphs.gpus import Gpu, Settings, Target, find_gpu
from dtype_bridge.graphs.routes.cudnn import library, plans
from dtype_bridge.graphs.routes.cudnn.known_faults import Feature
from dtype_bridge.graphs.runtime.cache import CACHE

pytestmark = pytest.mark.usefixtures("empty_cache")


CUBLAS = cudnn.behavior_note.CUBLASLT_DEPENDENCY
REFUSAL = RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")
DESCRIBED = Target(find_gpu("h100"), None, Settings(tf32=False, deterministic=False))
PRESENT = DESCRIBED._replace(device=torch.device("cuda", 2))
LARGE = 1, 4096, 4096  # On 132 multiprocessors, its best usual tile costs 2048.


def kernel(height=128, width=128, architecture=90):
    return f"cudnn_generated_fort_sm{architecture}_matmul_{height}x{width}x64".encode()


class ListOfPlans:
    """Stands in for a pygraph. Each plan is its serialized form, or the error of building it."""

    def __init__(self, **outcomes):
        self.names, self.outcomes = list(outcomes), list(outcomes.values())
        self.built, self.builds = [], 0
        self.deselect_numeric_notes = mock.Mock()
        self.select_behavior_notes = mock.Mock()
        self.deselect_behavior_notes = mock.Mock()

    def get_execution_plan_count(self):
        return len(self.names)

    def get_plan_name_at_index(self, index):
        return self.names[index]

    def build_plan_at_index(self, index):
        self.built.append(self.names[index])
        self.outcome = self.outcomes[index]
        if isinstance(self.outcome, Exception):
            raise self.outcome

    def serialize(self):
        if self.outcome is None:
            raise REFUSAL
        return list(self.outcome)

    def get_behavior_notes_for_plan_at_index(self, index):
        return [CUBLAS] if self.outcomes[index] == b"cublas" else []

    def get_workspace_size_plan_at_index(self, index):
        return 100 + index

    def execute_plan_at_index(self, index):
        return f"compiled {self.names[index]}"

    def plans(self, target=DESCRIBED, reasons=None, text="a graph", family="a family", **rules):
        def build():
            self.builds += 1
            return self

        return plans.plans(plans.PlanRequest(build, text, family, **rules), target, reasons)

    def order(self, **options):
        return [plan.name for plan in itertools.islice(self.plans(**options), 20)]


@pytest.fixture
def deserialize(monkeypatch):
    """Stands in for cuDNN's, so that the disk's plans load."""
    graph = mock.Mock(execute=lambda: "loaded")
    monkeypatch.setattr(library, "blank_graph", lambda target: graph)
    return graph.deserialize


@pytest.mark.parametrize(
    ("product", "tile", "processors", "cost"),
    [
        ((1, 128, 128), (128, 128), 7, 256),
        ((3, 300, 500), (128, 256), 7, 3 * 512),  # 18 tiles, bound by their multiplying.
        ((1, 300, 500), (64, 32), 7, 12 * 96),  # 80 tiles, bound by their loading.
        ((1, 5, 500), (64, 32), 16, 5 + 32),
        ((1, 500, 3), (64, 32), 8, 64 + 3),
        ((1, 1, 1), (12, 24), 8, 4.5),
    ],
)
def test_a_tile_costs_its_waves_times_its_multiplying_or_its_loading(
    product, tile, processors, cost
):
    assert plans.tile_cost(product, tile, processors) == cost


def test_a_reason_is_one_sentence_of_at_most_400_characters():
    assert plans.reason_of(RuntimeError(" No\n valid   engine...")) == "No valid engine."
    assert plans.reason_of(RuntimeError("a" + "x" * 500)) == "a" + "x" * 399 + "."


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("error", [REFUSAL, cudnn.cudnnGraphNotSupportedError("No.")])
def test_a_refusal_is_kept_quietly(error):
    with plans.unless_refused() as refusals:
        raise error
    assert refusals == [error]


@pytest.mark.parametrize("error", [NotImplementedError("why"), ImportError("why"), KeyError("why")])
def test_a_broken_engine_is_a_warning(error):
    warns = pytest.warns(RuntimeWarning, match="could not be built, so the next is tried.*why")
    with warns, plans.unless_refused(KeyError) as refusals:
        raise error
    assert refusals == [error]


@pytest.mark.parametrize(
    ("error", "failures"),
    [
        (RuntimeError("a bug"), ()),
        (ValueError("NOT_SUPPORTED"), ()),
        (torch.OutOfMemoryError("full"), (RuntimeError,)),
    ],
)
def test_any_other_error_is_raised(error, failures):
    with pytest.raises(type(error)), plans.unless_refused(*failures):
        raise error


def test_plans_come_in_cudnns_order_and_each_is_compiled_when_it_is_asked_for():
    graph = ListOfPlans(eng4=REFUSAL, eng7_k1=kernel(), eng2=kernel())
    found = graph.plans()
    plan = next(found)
    assert graph.built == ["eng4", "eng7_k1"] and db.cache_info().compiled == 1
    assert (plan.name, plan.engine, plan.workspace, plan.blob) == ("eng7_k1", 7, 101, kernel())
    assert plan.execute() == "compiled eng7_k1"
    (last,) = found
    assert last.name == "eng2" and last.key != plan.key
    assert (graph.built, graph.builds) == (["eng4", "eng7_k1", "eng2"], 1)
    assert db.cache_info().compiled == 2


def test_the_reasons_come_after_the_last_plan_once_each():
    graph, reasons = ListOfPlans(eng1=REFUSAL, eng2=kernel(), eng3=REFUSAL), ["Earlier."]
    assert graph.order(reasons=reasons) == ["eng2"]
    assert reasons == ["Earlier.", "CUDNN_STATUS_NOT_SUPPORTED."]


def test_a_graph_that_cudnn_refuses_has_no_plans():
    request, reasons = plans.PlanRequest(mock.Mock(side_effect=REFUSAL), "", ""), []
    assert list(plans.plans(request, DESCRIBED, reasons)) == []
    assert reasons == ["CUDNN_STATUS_NOT_SUPPORTED."]


@pytest.mark.parametrize(
    ("tiles", "product", "best", "compiled"),
    [
        ([(64, 32), (128, 128), (256, 128)], LARGE, 1, 2),  # They cost 6048, 2048 and 2048.
        ([(128, 80), (128, 128)], LARGE, 1, 2),  # 2704 is more than 1.3 times the best.
        ([(128, 88), (128, 128)], LARGE, 0, 1),  # 2592 is not.
        ([(64, 64), (64, 32)], LARGE, 0, 2),  # Neither is good enough.
        ([(64, 32), (64, 32), (128, 128)], LARGE, 0, 2),  # The knobs do not change the tile.
        ([(64, 32), (64, 64), (64, 64), (128, 128)], LARGE, 3, 4),
        ([(128, 128), (64, 32)], (1, 64, 32), 0, 1),  # One wave of 128 x 128 is good enough.
        ([(257, 64), (64, 32)], (1, 64, 32), 1, 2),
    ],
)
def test_plans_are_compiled_until_a_tile_suits_the_product(tiles, product, best, compiled):
    graph = ListOfPlans(**{f"eng0_k{n}": kernel(*tile) for n, tile in enumerate(tiles)})
    assert next(graph.plans(product=product)).name == f"eng0_k{best}"
    assert len(graph.built) == compiled


def test_a_plan_with_no_known_tile_wins_only_by_coming_first():
    graph = ListOfPlans(
        eng1=REFUSAL, eng2=b"cublas", eng3=kernel(64, 32), eng4=b"cublas", eng5=kernel()
    )
    assert graph.order(product=LARGE) == ["eng2", "eng5", "eng3", "eng4"]


def test_the_tiles_of_a_family_are_known_without_compiling_again():
    outcomes = {"eng1": kernel(64, 32), "eng2": kernel()}
    next(ListOfPlans(**outcomes).plans(product=LARGE))
    relative, stranger = ListOfPlans(**outcomes), ListOfPlans(**outcomes)
    next(relative.plans(product=LARGE, text="another graph"))
    next(stranger.plans(product=LARGE, text="a third", family="another family"))
    assert (relative.built, stranger.built) == (["eng2"], ["eng1", "eng2"])
    failing = ListOfPlans(eng1=kernel(64, 32), eng2=REFUSAL)
    assert failing.order(product=LARGE, text="a fourth") == ["eng1"]


def test_a_kernel_for_another_gpu_bars_its_whole_engine_if_the_request_says_so():
    outcomes = {
        "eng1_k0": kernel(architecture=89),
        "eng1_k1": kernel(architecture=89),
        "eng2": b"unreadable",
        "eng3": b"cublas",
        "eng4_k0": REFUSAL,
        "eng4_k1": kernel(),
        "eng0_k0": kernel(architecture=100),
        "eng5": kernel(architecture=93),
    }
    graph = ListOfPlans(**outcomes)
    assert graph.order(own_architecture=True) == ["eng3", "eng4_k1", "eng5"]
    assert "eng1_k1" not in graph.built
    assert len(ListOfPlans(**outcomes).order()) == 7


@pytest.mark.parametrize(
    ("switches", "rules", "notes"),
    [
        ({}, {}, ""),
        ({"deterministic": True}, {}, "NONDETERMINISTIC"),
        ({}, {"full_float32": True}, "TENSOR_CORE"),
        ({"tf32": True}, {"full_float32": True}, ""),
    ],
)
def test_torchs_switches_deselect_plans(switches, rules, notes):
    graph = ListOfPlans()
    graph.order(
        target=DESCRIBED._replace(settings=DESCRIBED.settings._replace(**switches)), **rules
    )
    graph.deselect_numeric_notes.assert_called_once_with(
        [getattr(cudnn.numerical_note, name) for name in notes.split()]
    )


@pytest.mark.parametrize("cublas", [None, True, False])
def test_cublas_is_allowed_required_or_barred(cublas):
    graph, call = ListOfPlans(), mock.call([CUBLAS])
    graph.order(cublas=cublas)
    assert graph.select_behavior_notes.call_args_list == ([call] if cublas is True else [])
    assert graph.deselect_behavior_notes.call_args_list == ([call] if cublas is False else [])


def test_a_known_fault_bars_its_plans_and_those_that_hide_their_engine(monkeypatch):
    monkeypatch.setattr(cudnn, "backend_version", lambda: 92400)
    graph = ListOfPlans(eng9_k1=b"a", backend_heuristics=b"b", eng8=b"c", a_frontend_plan=b"d")
    assert graph.order(target=PRESENT) == graph.names
    features = frozenset({Feature.EMPTY_SEQUENCES})
    assert graph.order(target=PRESENT, features=features) == ["eng8", "a_frontend_plan"]


def test_a_later_call_reads_the_memory_and_a_later_process_the_disk(deserialize):
    graph = ListOfPlans(eng1=REFUSAL, eng2=b"kernel")
    (first,) = graph.plans()
    (again,) = graph.plans()
    assert again is first
    CACHE.forget()
    reasons = []
    (read,) = graph.plans(reasons=reasons)
    assert read[1:4] == first[1:4] and (read.execute(), read.blob) == ("loaded", b"kernel")
    deserialize.assert_called_once_with(list(b"kernel"), enforce_precompiled=True)
    assert (graph.builds, db.cache_info().loaded) == (1, 1)
    assert reasons == ["CUDNN_STATUS_NOT_SUPPORTED."]


@pytest.mark.parametrize(
    "error", [cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError, ImportError]
)
def test_a_plan_that_does_not_load_is_compiled_again(deserialize, error):
    graph = ListOfPlans(eng1=b"kernel")
    graph.order()
    CACHE.forget()
    deserialize.side_effect = error("")
    assert next(graph.plans()).execute() == "compiled eng1" and db.cache_info().loaded == 0


def test_a_plan_that_cannot_be_serialized_runs_and_is_not_stored():
    plan = next(ListOfPlans(eng1=None).plans())
    assert (plan.execute(), plan.blob, db.cache_info().entries) == ("compiled eng1", b"", 0)


@pytest.mark.filterwarnings("ignore:One of cuDNN's engines")
@pytest.mark.parametrize(
    ("message", "builds"), [("NOT_SUPPORTED", 1), ("COMPILATION_FAILED", 2), ("a crash", 2)]
)
def test_only_a_refusal_that_will_not_pass_is_stored(message, builds):
    graph = ListOfPlans(eng1=RuntimeError(message))
    graph.order()
    CACHE.forget()
    assert graph.order() == [] and graph.builds == builds


@pytest.mark.parametrize("first", [DESCRIBED, PRESENT])
def test_the_frontends_own_engines_are_only_for_a_gpu_that_is_present(deserialize, first):
    graph = ListOfPlans(a_frontend_plan=b"a", eng1=b"b")
    graph.order(target=first)
    assert sorted(graph.order(target=PRESENT)) == ["a_frontend_plan", "eng1"]
    assert graph.order(target=DESCRIBED) == ["eng1"]


def test_the_cache_keeps_apart_all_that_changes_the_plans(monkeypatch):
    graph = ListOfPlans(eng1=kernel())
    changes = [
        {},
        {"text": "other"},
        {"product": LARGE},
        {"cublas": False},
        {"own_architecture": True},
        {"full_float32": True},
        {"target": DESCRIBED._replace(gpu=find_gpu("b200"))},
        {"target": DESCRIBED._replace(settings=Settings(tf32=True, deterministic=False))},
    ]
    keys = {next(graph.plans(**change)).key for change in changes}
    monkeypatch.setattr(cudnn, "backend_version", lambda: 90000)
    keys.add(next(graph.plans()).key)
    assert len(keys) == len(changes) + 1


def test_a_plan_is_loaded_with_the_handle_of_a_real_gpu(deserialize, monkeypatch):
    monkeypatch.setattr(plans, "handle_on", "handle {}".format)
    plans.loaded(b"ab", PRESENT._replace(gpu=Gpu("real", 900, 132, 1)))
    deserialize.assert_called_once_with("handle 2", [97, 98], enforce_precompiled=True)


def attention_graph(scheme, queries, keys, value_size=128):
    q, k = meta(scheme, 1, 32, queries, 128), meta(scheme, 1, 8, keys, 128)
    v = meta(scheme, 1, 8, keys, value_size, axis=-2)
    return db.graph(db.attention, q, k, v, route="cudnn")


@pytest.fixture
def built_plans(monkeypatch, empty_cache):
    """The names of the plans that cuDNN is asked to compile."""
    names, build = [], cudnn.pygraph.build_plan_at_index

    def record(graph, index):
        names.append(graph.get_plan_name_at_index(index))
        return build(graph, index)

    monkeypatch.setattr(cudnn.pygraph, "build_plan_at_index", record)
    return names


@pytest.mark.slow
@pytest.mark.driver
def test_a_described_gpu_is_not_given_the_engines_of_the_host(built_plans):
    with dry_run.seen_by_cudnn_frontend("b200"):
        assert attention_graph("fp8", 256, 8192).check("h100").status == "native"
    assert built_plans and not any("sm100" in name for name in built_plans)


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.parametrize("scheme", ["fp8", "mxfp8"])
def test_long_attention_avoids_the_split_plan_that_cudnn_gets_wrong(scheme, built_plans):
    attention_graph(scheme, 1, 8192).check("b200")
    is_affected = 92400 <= cudnn.backend_version() < 92600
    assert not (is_affected and any("_k38=1" in name for name in built_plans))


@pytest.mark.slow
@pytest.mark.driver
def test_wide_value_heads_avoid_the_engines_that_cudnn_gets_wrong(built_plans):
    attention_graph(BF16, 256, 256, value_size=256).check("b200")
    is_affected = 92301 <= cudnn.backend_version() < 92900
    assert not (is_affected and any(re.match("eng1[08]_", name) for name in built_plans))


@pytest.mark.slow
@pytest.mark.driver
def test_fp8_experts_avoid_the_cudnn_that_computes_only_the_first(monkeypatch, empty_cache):
    x, w = meta("fp8_row", 64, 128), meta("fp8_row", 4, 128, 128, batch_dims=1)
    graph = db.graph(db.grouped_linear, x, w, meta(torch.int32, 4))
    monkeypatch.setattr(cudnn, "backend_version", lambda: 91900)
    assert graph.check("rtx5090").route == "triton"


@pytest.mark.slow
@pytest.mark.driver
def test_a_kernel_whose_name_cannot_be_read_is_not_called_native(monkeypatch, empty_cache):
    serialize = cudnn.pygraph.serialize

    def renamed(graph):
        return bytes(serialize(graph)).replace(b"cudnn_generated", b"cudnn_elsewhere")

    monkeypatch.setattr(cudnn.pygraph, "serialize", renamed)
    x = meta("fp8", 64, 128)
    assert db.graph(db.linear, x, x, route="cudnn").check("b200").status == "emulated"
