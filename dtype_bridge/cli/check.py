"""dtype-bridge check: one command for each operator."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dtype_bridge.cli.output import Json, print_json, print_table

if TYPE_CHECKING:
    from dtype_bridge import Graph, Support

app = typer.Typer(help="Compile a graph for one GPU or all. Exits with 1 if a GPU cannot run it.")

Gpus = Annotated[list[str] | None, Option("--gpu", help="A GPU, such as h100. By default, five.")]
Scheme = Annotated[str, Option("--scheme", help="The scheme or dtype of all operands.")]
Weights = Annotated[str | None, Option("--weights", help="The weights' scheme, if it differs.")]
Rows = Annotated[
    str | None, Option("--rows", "-m", help="Values of M to check, such as 1,16,4096.")
]
Bias = Annotated[bool, Option("--bias", help="Add a bias.")]
Activation = Annotated[str | None, Option(help="relu, gelu, gelu_tanh or silu.")]
OutDtype = Annotated[str | None, Option(help="The dtype of the output.")]
OutScheme = Annotated[str | None, Option(help="Quantize the output, under a scale that is given.")]
Route = Annotated[str | None, Option(help="Only this route: cudnn, torch or triton.")]
Strict = Annotated[bool, Option("--strict", help="Fail unless native, not only if unsupported.")]
Sizes = Annotated[list[str], Argument(help="MxNxK. M may be a list, as in 1,16,256x4096x4096.")]
_Results = dict[int, dict[str, "Support"]]  # By the number of rows M, and then by the GPU's name.


def _gpu_names(arguments: list[str] | None) -> list[str]:
    """Splits each --gpu at its commas. "all", which is the default, stands for the usual GPUs."""
    from dtype_bridge.graphs.gpus import USUAL_GPUS

    names: list[str] = []
    for name in ",".join(arguments or ["all"]).split(","):
        names += USUAL_GPUS if name.lower() == "all" else [name]
    return names


def _cells(gpu: str, support: "Support") -> list[str | None]:
    """Returns one GPU's line of the table."""
    launches = f"{support.launches} launches"
    staged = f"{support.staged_bytes:,} bytes staged"
    return [gpu, support.status, support.route, launches, staged, support.reason]


def _as_json(results: _Results) -> object:
    """Returns the results as {M: {GPU: fields}}, or as {GPU: fields} if there is only one M."""
    reports = {}
    for rows, by_gpu in results.items():
        reports[rows] = {gpu: support._asdict() for gpu, support in by_gpu.items()}
    if len(reports) > 1:
        return reports
    return next(iter(reports.values()))


def _any_fails(results: _Results, strict: bool) -> bool:
    """Returns whether a result is unsupported, or with `strict` also emulated or unknown."""
    failing = {"unsupported", "emulated", "unknown"} if strict else {"unsupported"}
    for by_gpu in results.values():
        if any(support.status in failing for support in by_gpu.values()):
            return True
    return False


def _check_and_exit(
    graphs: Mapping[int, "Graph"], gpus: list[str] | None, strict: bool, json: bool
) -> None:
    """Checks each graph on each GPU, prints the results, and exits with 1 if any of them fails.

    `graphs` maps each number of rows M to its graph. `gpus` are the --gpu arguments as typed, and
    None means the usual GPUs. If no check fails, it exits with 0.
    """
    gpu_names = _gpu_names(gpus)
    results: _Results = {}
    for rows, graph in graphs.items():
        results[rows] = {gpu: graph.check(gpu) for gpu in gpu_names}
    if json:
        print_json(_as_json(results))
    else:
        for rows, by_gpu in results.items():
            print(repr(graphs[rows]))
            print_table(_cells(gpu, support) for gpu, support in by_gpu.items())
    raise typer.Exit(1 if _any_fails(results, strict) else 0)


@app.command()
def matmul(
    sizes: Annotated[list[str], Argument(help="MxNxK or BxMxNxK. M may be a list: 1,16x64x64.")],
    scheme: Scheme = "bf16",
    weights: Weights = None,
    gpu: Gpus = None,
    rows: Rows = None,
    bias: Bias = False,
    activation: Activation = None,
    out_dtype: OutDtype = None,
    route: Route = None,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """An M x K input times an N x K weight."""
    from dtype_bridge.cli import problems

    options = {"activation": activation, "out_dtype": out_dtype, "route": route}
    graphs = {}
    for m, shape in problems.shapes_by_rows(sizes, rows, problems.MATMUL_SIZES).items():
        graphs[m] = problems.matmul(shape, scheme, weights, bias, **options)
    _check_and_exit(graphs, gpu, strict, json)


@app.command()
def linear(
    sizes: Sizes,
    scheme: Scheme = "bf16",
    weights: Weights = None,
    gpu: Gpus = None,
    rows: Rows = None,
    bias: Bias = False,
    activation: Activation = None,
    residual: Annotated[bool, Option("--residual", help="Add a residual.")] = False,
    out_dtype: OutDtype = None,
    out_scheme: OutScheme = None,
    route: Route = None,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """A linear layer, which may add a residual or quantize its output."""
    from dtype_bridge.cli import problems

    options = {
        "activation": activation,
        "out_dtype": out_dtype,
        "out_scheme": out_scheme,
        "route": route,
    }
    graphs = {}
    for m, shape in problems.shapes_by_rows(sizes, rows, problems.LINEAR_SIZES).items():
        graphs[m] = problems.linear(shape, scheme, weights, bias, residual, **options)
    _check_and_exit(graphs, gpu, strict, json)


@app.command("gated-linear")
@app.command("gated_linear", hidden=True)
@app.command("gated", hidden=True)
def gated_linear(
    sizes: Sizes,
    scheme: Scheme = "bf16",
    weights: Weights = None,
    gpu: Gpus = None,
    rows: Rows = None,
    activation: Activation = "silu",
    out_dtype: OutDtype = None,
    out_scheme: OutScheme = None,
    route: Route = None,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """An M x K input through a gate and an up projection, each N x K."""
    from dtype_bridge.cli import problems

    options = {
        "activation": activation,
        "out_dtype": out_dtype,
        "out_scheme": out_scheme,
        "route": route,
    }
    graphs = {}
    for m, shape in problems.shapes_by_rows(sizes, rows, problems.GATED_SIZES).items():
        graphs[m] = problems.gated_linear(shape, scheme, weights, **options)
    _check_and_exit(graphs, gpu, strict, json)


@app.command("grouped-linear")
@app.command("grouped_linear", hidden=True)
@app.command("grouped", hidden=True)
def grouped_linear(
    sizes: Annotated[list[str], Argument(help="ExMxNxK: M rows in all, for E experts of N x K.")],
    scheme: Scheme = "bf16",
    weights: Weights = None,
    gpu: Gpus = None,
    rows: Rows = None,
    bias: Bias = False,
    activation: Activation = None,
    route: Route = None,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """The experts of a mixture, each on its own rows."""
    from dtype_bridge.cli import problems

    options = {"activation": activation, "route": route}
    graphs = {}
    for m, shape in problems.shapes_by_rows(sizes, rows, problems.GROUPED_SIZES).items():
        graphs[m] = problems.grouped_linear(shape, scheme, weights, bias, **options)
    _check_and_exit(graphs, gpu, strict, json)


@app.command()
def attention(
    sizes: Annotated[
        list[str], Argument(help="The queries' batch x heads x sequence x head size.")
    ],
    scheme: Scheme = "bf16",
    kv_heads: Annotated[
        int | None, Option(min=1, max=2**20, help="If k and v have fewer heads.")
    ] = None,
    keys: Annotated[
        int | None, Option(min=0, max=2**24, help="If there are more keys than queries.")
    ] = None,
    causal: Annotated[bool, Option("--causal", help="Mask later keys.")] = False,
    gpu: Gpus = None,
    rows: Rows = None,
    route: Route = None,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """Scaled dot-product attention. Here the rows are the queries."""
    from dtype_bridge.cli import problems

    if rows is not None and keys is None:
        # --rows replaces the number of queries. The keys keep the sequence length in `sizes`.
        shapes_by_length = problems.shapes_by_rows(sizes, None, problems.ATTENTION_SIZES)
        keys = max(shapes_by_length)  # The longest, if `sizes` lists several.
    graphs = {}
    for queries, shape in problems.shapes_by_rows(sizes, rows, problems.ATTENTION_SIZES).items():
        graphs[queries] = problems.attention(shape, scheme, kv_heads, keys, causal, route=route)
    _check_and_exit(graphs, gpu, strict, json)


@app.command()
def conv(
    input: Annotated[str, Argument(help="The input's shape, such as 32x64x56x56.")],
    weight: Annotated[str, Argument(help="The weight's shape, such as 128x64x3x3.")],
    scheme: Scheme = "bf16",
    weights: Weights = None,
    stride: str = "1",
    padding: str = "0",
    dilation: str = "1",
    groups: Annotated[int, Option(min=1, max=2**24)] = 1,
    transposed: Annotated[bool, Option("--transposed")] = False,
    gpu: Gpus = None,
    bias: Bias = False,
    activation: Activation = None,
    out_dtype: OutDtype = None,
    route: Route = None,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """A convolution in one, two or three dimensions."""
    from dtype_bridge.cli import problems

    graph = problems.conv(
        input,
        weight,
        scheme,
        weights,
        bias,
        geometry={"stride": stride, "padding": padding, "dilation": dilation},
        groups=groups,
        transposed=transposed,
        activation=activation,
        out_dtype=out_dtype,
        route=route,
    )
    _check_and_exit({0: graph}, gpu, strict, json)  # The key of a lone graph is never printed.
