"""dtype-bridge check: one command for each operator."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Argument, Option

from dtype_bridge.cli.output import Json, print_json, print_table

app = typer.Typer(
    help="Compile a graph for one card or all. The exit status is 1 if a card falls short."
)

Gpus = Annotated[list[str] | None, Option("--gpu", help="A card, such as h100. By default, five.")]
Scheme = Annotated[str, Option("--scheme", help="The scheme or dtype of all operands.")]
Weights = Annotated[str | None, Option("--weights", help="That of the weights, if it differs.")]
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


def _judge(graphs: dict[Any, Any], gpus: list[str] | None, strict: bool, json: bool) -> None:
    from dtype_bridge.graphs.gpus import USUAL_GPUS

    names = [name for given in gpus or ["all"] for name in given.split(",")]
    cards = [card for name in names for card in (USUAL_GPUS if name.lower() == "all" else [name])]
    verdicts = {rows: {card: graph.check(card) for card in cards} for rows, graph in graphs.items()}
    if json:
        plain = {
            m: {card: s._asdict() for card, s in by_card.items()} for m, by_card in verdicts.items()
        }
        print_json(plain if len(plain) > 1 else next(iter(plain.values())))
    for rows, by_card in {} if json else verdicts.items():
        print(repr(graphs[rows]))
        print_table(
            (
                card,
                s.status,
                s.route,
                f"{s.launches} launches",
                f"{s.staged_bytes:,} bytes staged",
                s.reason,
            )
            for card, s in by_card.items()
        )
    failing = ("unsupported", "emulated", "unknown") if strict else ("unsupported",)
    found = [support.status for by_card in verdicts.values() for support in by_card.values()]
    raise typer.Exit(int(any(status in failing for status in found)))


def _for_each_size(
    name: str, sizes: list[str], rows: str | None, place: int, *arguments: Any, **options: Any
) -> dict[int, Any]:
    from dtype_bridge.cli import problems

    build: Callable[..., Any] = getattr(problems, name)
    shapes = problems.with_each_row_count(" ".join(sizes), rows, place, problems.SHAPES[name])
    return {shape[place]: build(shape, *arguments, **options) for shape in shapes}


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
    options = {"activation": activation, "out_dtype": out_dtype, "route": route}
    _judge(
        _for_each_size("matmul", sizes, rows, -3, scheme, weights, bias, **options),
        gpu,
        strict,
        json,
    )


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
    """The same, with a residual or a quantized output."""
    options = {
        "activation": activation,
        "out_dtype": out_dtype,
        "out_scheme": out_scheme,
        "route": route,
    }
    graphs = _for_each_size("linear", sizes, rows, -3, scheme, weights, bias, residual, **options)
    _judge(graphs, gpu, strict, json)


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
    options = {
        "activation": activation,
        "out_dtype": out_dtype,
        "out_scheme": out_scheme,
        "route": route,
    }
    _judge(
        _for_each_size("gated_linear", sizes, rows, -3, scheme, weights, **options),
        gpu,
        strict,
        json,
    )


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
    options = {"activation": activation, "route": route}
    graphs = _for_each_size("grouped_linear", sizes, rows, -3, scheme, weights, bias, **options)
    _judge(graphs, gpu, strict, json)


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

    if rows is not None and keys is None:  # The sequence that was given is what they attend to.
        shape = problems.SHAPES["attention"]
        keys = max(s[-2] for s in problems.with_each_row_count(" ".join(sizes), None, -2, shape))
    graphs = _for_each_size(
        "attention", sizes, rows, -2, scheme, kv_heads, keys, causal, route=route
    )
    _judge(graphs, gpu, strict, json)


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
        input, weight, scheme, weights, bias,
        {"stride": stride, "padding": padding, "dilation": dilation},
        groups=groups, transposed=transposed, activation=activation,
        out_dtype=out_dtype, route=route,
    )  # fmt: skip
    _judge({None: graph}, gpu, strict, json)
