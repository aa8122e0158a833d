// The contract between the bindings, which check everything, and the kernels, which check nothing.
#pragma once

#include <cstdint>

#include "dtype_bridge/data_type.h"

namespace dtype_bridge {

// How scales come about.
enum class Rule { None, Given, Up, Floor, Even, Nearest, Search };

// Values of shape [batch, rows, columns] beside their codes, all contiguous. Each row of codes is
// padded to whole packs. Scales and zero points form a grid with one cell for each block.
struct Job {
  DataType wide;  // FLOAT64, FLOAT32, FLOAT16 or BFLOAT16
  Format element;
  Format scale_format;
  int bits;  // That a code takes in `data`.
  int64_t batch, rows, columns, block_rows, block_columns;
  int64_t row_bytes, grid_rows, grid_columns;
  Rule rule;
  bool saturate, stochastic;
  uint64_t seed;
  float global_scale;
  char* values;
  uint8_t* data;
  uint8_t* scales;
  uint8_t* zero_points;  // May be null.
};

// The most blocks in a tile, and the columns that are worked on at once: both stay in L1.
inline constexpr int64_t kTileBlocks = 256;
inline constexpr int64_t kPiece = 2048;

// A rectangle of one batch entry. Where scales are to be found, it is made of whole blocks.
struct Tile {
  int64_t first_row, rows;  // Rows count on through the batch.
  int64_t first_column, columns;
  int64_t cell;  // Of the block that holds its first value.
};

// The least and greatest of zero and some values. NaN if one of them is not finite.
struct Range {
  float low, high;
};

// For 4-bit codes under 8-bit scales: every result, by its scale.
union NibbleTable {
  uint8_t bytes[256][2][16];  // The low and the high bytes of 16-bit results.
  alignas(64) float floats[256][16];
};

// For bfloat16 values under 8-bit scales.
struct ScaleTable {
  uint8_t scales[1 << 15];  // A block's scale, by the bits of its largest magnitude.
  int16_t limits[256][8];   // By the scale, the largest magnitude that each FP4 code takes.
};

struct Kernels {
  void (*quantize)(const Job&, const Tile&);
  void (*dequantize)(const Job&, const Tile&, const NibbleTable*);
  // Fills the table and returns true, if this instruction set and job gain by it.
  bool (*tabulate)(const Job&, NibbleTable*);
  bool (*fill_table)(const Job&, ScaleTable*);  // Likewise.
  // For a job of one row. It stops short of any values that need care, and says how many it took.
  int64_t (*quantize_by_table)(const Job&, const ScaleTable&, int64_t first, int64_t count);
  Range (*range)(const Job&, int64_t first, int64_t count);
  float (*largest_finite)(const Job&, int64_t first, int64_t count);
  void (*store_scale)(const Job&, int64_t cell, Range);
  void (*pack)(const uint8_t* codes, int64_t count, int bits, uint8_t* data);
  void (*unpack)(const uint8_t* data, int64_t count, int bits, uint8_t* codes);
};

// out = x W^T + bias, for a few rows of x. W is the one matrix of a job that decodes.
struct Product {
  Job weight;
  bool swizzled;  // Whether its scales are in 128 x 4 tiles.
  int64_t rows;   // Of x, and of the output.
  DataType x_type, bias_type, out_type;
  const char *x, *bias;  // The bias may be null.
  char* out;
  float* arranged;  // Room for x as float32, in the order in which the decoder gives the weights.
  int64_t stride;   // Between its rows: the columns, up to a multiple of kLongestStep.
};

// The most columns of a tile that is decoded.
inline constexpr int64_t kChunk = 4096;
// The most values that a decoder takes at once, and the weight's rows that a thread takes at once.
inline constexpr int64_t kLongestStep = 128, kProductRows = 32;

struct ProductKernels {
  bool (*takes)(const Format& element, int64_t block_columns);  // 0 is a block for the whole row.
  void (*arrange)(const Product&);
  // For these rows of W. Returns whether every result is finite.
  bool (*multiply)(const Product&, int64_t first_row, int64_t rows);
  // Writes a tile of W in the order of `arranged`. Its columns start and end at whole steps.
  void (*decode)(const Product&, const Tile&, float* out);
};

// Signed codes [rows, depth], with a float32 scale for each group along a row.
struct IntegerWeight {
  const uint8_t *codes, *scales;
  int bits;  // 8 or 4
  int64_t rows, depth, row_bytes, group_depth, groups;
  int64_t scale_stride;  // From one row's scales to the next's. It is 0 if they share one.
};

// Where a convolution's output pixels begin to read its padded input.
struct Images {
  int64_t height, width;  // Of the output.
  int64_t image_stride, line_stride;
};

// out = x W^T + bias for 8-bit x, with each group's sum exact in int32.
struct IntegerProduct {
  IntegerWeight weight;
  const uint8_t* x;
  bool x_is_signed, x_has_zero_point;
  int zero_point;         // Of x as unsigned codes. Signed ones move up by 128.
  const float* x_scales;  // One for each row, or for each image.
  int64_t rows;           // Of x, or the pixels of all the output's images.
  DataType bias_type, out_type;
  const char* bias;  // May be null.
  char* out;

  // The rest is for a convolution, whose x is padded and unsigned. `taps` is null without one.
  const int64_t* taps;  // For each column of W, how far from a pixel's start its code lies.
  Images images;
  bool has_relu;
  float out_scale;  // If the output is int8.
};

// The most rows of x in a panel, and the rows of W that all panels meet before the next ones do.
inline constexpr int64_t kLongestPanel = 64, kBandRows = 24;

// One thread's memory for a tile of the output.
struct PanelRoom {
  char *panels, *band;
  int64_t band_stride;
  int32_t* offsets;  // One for each group of the band.
};

// Those that multiply return whether every result is finite.
struct IntegerKernels {
  bool (*is_supported)();
  int code_bytes;  // In a panel.
  int few_rows;    // Up to so many, `multiply_rows` is the quicker.
  void (*arrange_rows)(const IntegerProduct&, char* room);
  bool (*multiply_rows)(const IntegerProduct&, const IntegerWeight& part, const char* arranged,
                        int64_t first_column);
  bool (*multiply_panels)(const IntegerProduct&, const Tile&, const PanelRoom&);
};

// A norm over the columns of x + residual. All but x may be null, and `total` is if `residual` is.
struct Norm {
  DataType type, weight_type, bias_type;
  int64_t columns;
  bool centers;  // Whether it takes the mean off, as a layer norm does.
  float eps;
  const char *x, *residual, *weight, *bias;
  char* total;
};

// Keys or values as float32, contiguous. Their size is a multiple of kHeadSizeStep.
struct FloatRows {
  const float* values;
  int64_t count, size;
};

// Both are whole vectors in every instruction set.
inline constexpr int64_t kHeadSizeStep = 16, kScoreStep = 16;

struct AttentionKernels {
  void (*score_keys)(const float* query, const FloatRows& keys, float* scores);
  float (*largest_score)(const float* scores, int64_t count, float so_far);
  float (*weigh_scores)(float* scores, int64_t count, float largest);
  void (*add_weighted_values)(const float* weights, const FloatRows& values, float* totals);
};

// What each file of sets/ defines.
struct InstructionSet {
  int rank;
  Kernels blocks;
  ProductKernels product;
  IntegerKernels integers;
  void (*normalize)(const Norm&, int64_t row, float* room, DataType out_type, char* out);
  AttentionKernels attention;
};

}  // namespace dtype_bridge
