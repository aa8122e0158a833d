"""The product's kernel: activation(x @ w^T + bias) * (x @ up^T) + residual, for a quantized w.

x is [rows, depth] and w is [experts, columns, depth], where the depth is K, the axis of the sums.
A program computes one tile of the result, transposed, in steps along K. A split is one program's
share of those steps. `config` is a ProductConfig, whose `method` names a function of steps.py.
"""

import triton
import triton.language as tl

from dtype_bridge.graphs.routes.triton import arrivals, ptx, steps

_ONE_OVER_SQRT_2 = tl.constexpr(0.7071067811865476)
_MINUS_2_SQRT_2_OVER_PI = tl.constexpr(-1.5957691216057308)


@triton.jit
def _later(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns the larger of two ends. A scan with it gives a running maximum."""
    return tl.maximum(a, b)


@triton.jit
def _ends_of(
    offsets: tl.tensor, expert: tl.tensor, rows: tl.tensor, experts: tl.constexpr
) -> tl.tensor:
    """Returns the row of x at which each of `expert`, a rising vector of indexes, ends.

    Index -1 ends at 0, and any from `experts` on at `rows`. With offsets [3, 40] and 50 rows, the
    indexes [-1, 0, 1, 2] give [0, 3, 40, 50].

    The ends stay within x and never fall, so no two experts share a row whatever the offsets are.
    """
    given = tl.load(offsets + expert, (expert >= 0) & (expert < experts), other=0)
    within_x = tl.minimum(tl.maximum(given, 0), rows).to(tl.int32)
    ends = tl.where(expert < experts, within_x, rows)
    return tl.associative_scan(ends, 0, _later)


@triton.jit
def rows_of_tile(
    offsets: tl.tensor,
    rows: tl.tensor,
    experts: tl.constexpr,
    span: tl.constexpr,
    height: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns this program's expert, its first row, and the end of the expert's rows.

    `offsets` has the row at which each expert ends, and the rows past the last one count as one
    more expert. Each expert's rows are cut into tiles of `height`, and program i takes tile i. With
    offsets [3, 40] and a height of 32, the tiles start at rows 0, 3 and 35.

    `rows` counts the rows of x, and `span` is a power of two above `experts`. A program with no
    rows gets three zeros.
    """
    tile = tl.program_id(0)
    expert = tl.arange(0, span)
    starts = _ends_of(offsets, expert - 1, rows, experts)
    ends = _ends_of(offsets, expert, rows, experts)
    tile_counts = (ends - starts + height - 1) // height
    tiles_before = tl.cumsum(tile_counts, 0) - tile_counts
    is_mine = (tiles_before <= tile) & (tile < tiles_before + tile_counts)
    # One expert at most has this tile, so each sum picks one number, or gives 0.
    first_row = tl.sum(tl.where(is_mine, starts + (tile - tiles_before) * height, 0))
    own_expert = tl.sum(tl.where(is_mine, expert, 0))
    end = tl.sum(tl.where(is_mine, ends, 0))
    return own_expert, first_row, end


@triton.jit
def _steps_of_split(config: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns this program's first step along K, and how many steps it takes."""
    all_steps: tl.constexpr = (config.depth + config.tile_depth - 1) // config.tile_depth
    first_step = tl.program_id(2) * config.steps_per_split
    step_count = config.steps_per_split
    if all_steps % config.steps_per_split:  # The last split is shorter.
        step_count = tl.minimum(config.steps_per_split, all_steps - first_step)
    return first_step, step_count


@triton.jit
def _zero_sums(config: tl.constexpr) -> tl.tensor:
    """Returns a tile of zeros, in the type and the order in which the loop keeps its sums."""
    w_matrix: tl.constexpr = config.w
    total = tl.full((config.tile_columns, config.tile_rows), 0, tl.float32)
    if config.method == "whole_rows" and not w_matrix.element.is_float:
        total = total.to(tl.int32)  # Sums of int8 are exact.
    if config.rows_first:  # The loop keeps its sums as [tile_rows, tile_columns].
        total = tl.trans(total)
    return total


@triton.jit
def _load_x_tile(
    x: tl.tensor,
    step: tl.tensor,
    is_inside: tl.tensor,
    items_per_step: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Returns one step's tile of x, as [items_per_step, tile_rows].

    An item is a stored element: one value, or one byte of codes. `x` points to the tile of step 0,
    and `is_inside` says which of its rows exist.
    """
    if config.depth % config.tile_depth:  # The last step reaches past the end of K.
        start = step * config.tile_depth
        is_inside &= start + tl.arange(0, items_per_step)[:, None] < config.depth
    if config.x is None:  # x is high-precision.
        x_tile = tl.load(x + step * items_per_step, is_inside, other=0)
    else:  # Codes need no mask: their K is whole tiles, and rows past the end point to the last.
        x_tile = tl.load(x + step * items_per_step)
    return x_tile


@triton.jit
def _with_remaining_scales(
    total: tl.tensor,
    x_scales: tl.tensor,
    row: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    column: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Returns the sums times the scales that have waited for the last step.

    Those are the scales that serve a whole row, and the weight's global scale.
    """
    w_matrix: tl.constexpr = config.w
    if config.method == "whole_rows":
        x_matrix: tl.constexpr = config.x
        total = total.to(tl.float32) * steps.scale_values(scales, column, 0, w_matrix)
        total *= steps.scale_values(x_scales, row, 0, x_matrix)
    elif w_matrix.grid_columns == 1 and config.x is None:  # Each row of w is a single block.
        total *= steps.scale_values(scales, column, 0, w_matrix)
    # "e2m1" is FP4, and of its schemes only NVFP4 has blocks of 16.
    is_nvfp4: tl.constexpr = w_matrix.format == "e2m1" and w_matrix.block_depth == 16
    if config.method == "packed" and is_nvfp4 and config.decoder != "gpu":
        total *= ptx.NVFP4_GAIN  # The bitwise decoder of NVFP4 gives values this much too small.
    # With `overflows_half`, each step has applied the global scale already.
    if global_scale is not None and not config.overflows_half:
        total *= tl.load(global_scale)
    return total


@triton.jit
def _sums(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scale: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    row_end: tl.tensor,
    column: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Returns this program's share of the sums over K, with all the weight's scales applied.

    They are float32 [tile_columns, tile_rows]. `row` [1, tile_rows] and `column` [tile_columns, 1]
    number the tile's rows and columns in the result, and `row_end` is where the expert's rows end.

    `scales`, `zero_points` and `global_scale` point to the weight's. If x stays quantized, its
    `x_scales` are applied too, but its global scale is left to the caller.
    """
    w_matrix: tl.constexpr = config.w
    x_values_per_item: tl.constexpr = 1 if config.x is None else config.x.pack  # 2 for FP4.
    x_items_per_step: tl.constexpr = config.tile_depth // x_values_per_item
    if config.x is not None:  # x stays quantized, so both are loaded in their own types.
        x_matrix: tl.constexpr = config.x
        x = steps.typed(x, x_matrix)
        w = steps.typed(w, w_matrix)

    # Each pointer moves to this program's rows, columns and expert.
    clamped_row = tl.minimum(row, row_end - 1)  # Rows past the end point to the last one.
    x_row_start = clamped_row.to(tl.int64) * (config.depth // x_values_per_item)
    x += x_row_start + tl.arange(0, x_items_per_step)[:, None]
    w += (expert.to(tl.int64) * config.columns + column) * w_matrix.row_bytes
    scales += expert.to(tl.int64) * w_matrix.scales_per_expert
    if zero_points is not None:
        zero_points += expert.to(tl.int64) * w_matrix.scales_per_expert
    if global_scale is not None:
        global_scale += expert * w_matrix.global_scales_per_expert

    # Each step adds one tile's product to `total`.
    first_step, step_count = _steps_of_split(config)
    total = _zero_sums(config)
    for step_in_split in range(step_count):
        step = first_step + step_in_split
        start = step * config.tile_depth
        x_tile = _load_x_tile(x, step, row < row_end, x_items_per_step, config)
        if config.method == "packed":
            total = steps.packed(total, x_tile, w, scales, column, step, config)
        elif config.method == "fp8_blocks":
            total = steps.fp8_blocks(
                total, x_tile, x_scales, clamped_row, w, scales, column, step, config
            )
        elif config.method == "whole_rows":
            total = steps.whole_rows(total, x_tile, w, step, config)
        elif config.method == "dot_scaled":
            total = steps.dot_scaled(
                total, x_tile, x_scales, clamped_row, w, scales, column, step, config
            )
        else:
            total = steps.general(
                total, x_tile, w, scales, zero_points, global_scale, column, start, config
            )

    if config.rows_first:
        total = tl.trans(total)
    return _with_remaining_scales(
        total, x_scales, clamped_row, scales, global_scale, column, config
    )


@triton.jit
def _activated(y: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """Returns the activation of this name, or y itself if the name is empty."""
    if name == "relu":
        y = tl.where(y < 0, 0.0, y)  # NaN stays.
    elif name == "silu":
        y = y / (1 + tl.exp(-y))
    elif name == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * _ONE_OVER_SQRT_2))
    elif name == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        cubic = y + 0.044715 * y * y * y
        y = y / (1 + tl.exp(cubic * _MINUS_2_SQRT_2_OVER_PI))
    return y


@triton.jit
def _sum_of_parts(
    parts: tl.tensor, size: tl.tensor, is_inside: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Adds up the partial sums that the splits of K have stored for this tile, in a fixed order.

    `parts` points to those of split 0, and each next split's lie `size` values further on.
    """
    total = tl.full((config.tile_columns, config.tile_rows), 0, tl.float32)
    for split in range(config.splits):
        # ".cg" reads past the L1 cache, which does not see what other programs have written.
        total += tl.load(parts + split * size, is_inside, other=0.0, cache_modifier=".cg")
    return total


@triton.jit
def _own_rows(offsets: tl.tensor, rows: tl.tensor, config: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns this program's expert, its first row, and the end of the expert's rows.

    With no `offsets`, all rows are those of expert 0.
    """
    expert = tl.full((), 0, tl.int32)
    first_row = tl.program_id(0) * config.tile_rows
    row_end = rows
    if offsets is not None:
        expert, first_row, row_end = rows_of_tile(
            offsets,
            rows,
            tl.constexpr(config.experts),
            tl.constexpr(config.expert_span),
            tl.constexpr(config.tile_rows),
        )
    return expert, first_row, row_end


@triton.jit
def _is_last_split(workspace: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Counts this program in, and returns whether it is the last of its tile's splits to arrive."""
    tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    # The workspace starts with a counter of two float32 words for each tile.
    return arrivals.is_last(workspace + 2 * tile, config.splits)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_global_scale: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    w_global_scale: tl.tensor,
    w_zero_points: tl.tensor,
    up: tl.tensor,
    up_scales: tl.tensor,
    up_global_scale: tl.tensor,
    up_zero_points: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    workspace: tl.tensor,
    rows: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Writes one tile of `out`. The grid is [row tiles, column tiles, splits of K].

    `up` is a gated layer's second weight, and `offsets` has the row at which each expert ends. Both
    are None otherwise. `rows` counts the rows of x.
    With splits, `workspace` has two words of a counter for each tile, and then the partial sums.
    """
    expert, first_row, row_end = _own_rows(offsets, rows, config)
    # The tile is transposed: `row` is [1, tile_rows], and `column` is [tile_columns, 1].
    row = first_row + tl.arange(0, config.tile_rows)[None, :]
    column = tl.program_id(1) * config.tile_columns + tl.arange(0, config.tile_columns)[:, None]
    is_inside = (row < row_end) & (column < config.columns)
    if config.columns % config.tile_columns:  # The last column is read again, which needs no mask.
        column = tl.minimum(column, config.columns - 1)
    out_offsets = row.to(tl.int64) * config.columns + column

    if expert == config.experts:  # These rows lie past the last expert's, and become zeros.
        tl.store(out + out_offsets, tl.full(out_offsets.shape, 0, out.dtype.element_ty), is_inside)
    elif first_row < row_end:  # The grid may have more tiles than the routing needs.
        sums = _sums(
            x,
            x_scales,
            w,
            w_scales,
            w_zero_points,
            w_global_scale,
            expert,
            row,
            row_end,
            column,
            config,
        )
        if up is not None:
            up_sums = _sums(
                x,
                x_scales,
                up,
                up_scales,
                up_zero_points,
                up_global_scale,
                expert,
                row,
                row_end,
                column,
                config,
            )
        # With several splits, each stores its part, and only the last to arrive goes on.
        is_complete = True
        if config.splits > 1:
            tile_count = tl.num_programs(0) * tl.num_programs(1)
            part_size = rows.to(tl.int64) * config.columns
            parts = workspace + 2 * tile_count + out_offsets  # They follow the counters.
            split = tl.program_id(2)
            tl.store(parts + split * part_size, sums, is_inside)
            if up is not None:  # Its parts follow those of all the splits of w.
                tl.store(parts + (config.splits + split) * part_size, up_sums, is_inside)
            is_complete = _is_last_split(workspace, config)
        if is_complete:
            if config.splits > 1:
                sums = _sum_of_parts(parts, part_size, is_inside, config)
                if up is not None:
                    up_parts = parts + config.splits * part_size
                    up_sums = _sum_of_parts(up_parts, part_size, is_inside, config)
            # The epilogue. `_sums` has applied every scale but the global one of x.
            x_gain = 1.0 if x_global_scale is None else tl.load(x_global_scale)
            y = sums * x_gain
            if bias is not None:
                y += tl.load(bias + expert * config.columns + column).to(tl.float32)
            y = _activated(y, tl.constexpr(config.activation))
            if up is not None:
                y *= up_sums * x_gain
            if residual is not None:
                y += tl.load(residual + out_offsets, is_inside).to(tl.float32)
            tl.store(out + out_offsets, y.to(out.dtype.element_ty), is_inside)
