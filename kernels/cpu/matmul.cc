#include <glog/logging.h>

#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/float_block.h"
#include "kernels/cpu/fp8.h"
#include "kernels/cpu/loops.h"

namespace eagerpipe::cpu {
namespace {

constexpr int64_t kTile = 512;    // rows and columns of output that one thread computes at a time
constexpr int64_t kDepth = 4096;  // bounds the widened copies of BF16 inputs

// Equal chunks of at most kTile, so that threads finish together.
int64_t TileSize(int64_t extent) { return RoundUp(CeilDiv(extent, CeilDiv(extent, kTile)), 16); }

// One factor of a tile's matmul.
struct Factor {
  FloatBlock block;
  bool depth_is_rows;
};

// `part` is [rows of the tile or its columns, depth]. An FP8 operand gives the copy that the GPU would read.
Factor LoadFactor(const Operand& operand, bool depth_is_rows, const Rectangle& part,
                  std::vector<float>& buffer) {
  if (operand.is_fp8()) return {LoadFp8Block(operand, depth_is_rows, part, buffer), false};
  return {LoadBlock(operand.plain, depth_is_rows ? Rectangle{part.col, part.row, part.cols, part.rows} : part,
                    buffer),
          depth_is_rows};
}

void AddToEachRow(const FloatBlock& sums, const FloatBlock& bias) {
  for (int64_t row = 0; row < sums.rows; ++row) {
    for (int64_t i = 0; i < sums.cols; ++i) sums.Row(row)[i] += bias.data[i];
  }
}

}  // namespace

void Matmul(Tensor out, const Operand& a, const Operand& b, const MatmulOptions& options) {
  const int64_t depth = options.transpose_a ? a.plain.rows : a.plain.cols;
  CHECK_EQ(depth, options.transpose_b ? b.plain.cols : b.plain.rows);
  CHECK_EQ(out.rows, options.transpose_a ? a.plain.cols : a.plain.rows);
  CHECK_EQ(out.cols, options.transpose_b ? b.plain.rows : b.plain.cols);
  const int64_t tile_rows = TileSize(out.rows), tile_cols = TileSize(out.cols);
  const int64_t tiles_across = CeilDiv(out.cols, tile_cols);
  ParallelChunks(CeilDiv(out.rows, tile_rows) * tiles_across, 1, [&](int64_t index, int64_t /*end*/) {
    thread_local std::vector<float> a_buffer, b_buffer, out_buffer;
    const int64_t row = index / tiles_across * tile_rows, col = index % tiles_across * tile_cols;
    const Rectangle tile{row, col, std::min(tile_rows, out.rows - row), std::min(tile_cols, out.cols - col)};
    const FloatBlock sums = OutputBlock(out, tile, out_buffer);
    if (!options.addend.empty()) CopyIntoBlock(sums, options.addend, tile);
    for (int64_t done = 0; done < depth; done += kDepth) {
      const int64_t count = std::min(kDepth, depth - done);
      const Factor left = LoadFactor(a, options.transpose_a, {row, done, tile.rows, count}, a_buffer);
      const Factor right = LoadFactor(b, !options.transpose_b, {col, done, tile.cols, count}, b_buffer);
      Gemm(sums, options.scale, left.block, left.depth_is_rows, right.block, !right.depth_is_rows,
           done == 0 && options.addend.empty() ? 0 : 1);
    }
    if (!options.bias.empty()) AddToEachRow(sums, LoadBlock(options.bias, {0, col, 1, tile.cols}, a_buffer));
    StoreBlock(out, tile, sums);
  });
}

}  // namespace eagerpipe::cpu
