// The general kernels, compiled for one instruction set. Each file of sets/ ends by including this.
//
// Such a file starts with two comments that CMake reads: a pattern for the processors that it is
// built for, and its compiler flags, which are also the features that it needs at run time. Then:
//
// - Vectors of eight lanes and their `Lanes`, from vectors_128.h or vectors_256.h.
// - `FastPaths`, of fast_paths.h, and `kRank`. A processor uses the highest rank that it has.
// - For the product: `Vector` and `Words` of `kLanes` lanes with `fused`, `broadcast` and `pick`,
//   and the `widen_bytes`, `NibbleLookup` and `SmallFloats` that decoders.h builds on.
// - For the integer product, `Dots`. Each of its functions adds products to each lane's int32:
//   `add` those of a word of input `Code`s by one of weights, `add_bytes` those of four int8
//   weights by as many inputs, and `add_nibbles` those of two such words whose weights are from 0
//   to 15. `add_bytes` may add a constant to every weight.
#pragma once

#include "attention.h"
#include "encoding.h"
#include "integer_panels.h"
#include "integer_rows.h"
#include "norm.h"
#include "product.h"

namespace dtype_bridge {

extern const InstructionSet INSTRUCTION_SET = {
    kRank,
    {quantize, dequantize, FastPaths::tabulate, FastPaths::fill_table, FastPaths::quantize_by_table,
     range, largest_finite, store_scale, pack, unpack},
    {takes, arrange, multiply, decode},
    {Dots::is_supported, sizeof(Dots::Code), kLanes / 2, arrange_rows, multiply_rows,
     multiply_panels},
    normalize,
    {score_keys, largest_score, weigh_scores, add_weighted_values},
};

}  // namespace dtype_bridge
