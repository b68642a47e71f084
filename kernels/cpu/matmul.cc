#include <glog/logging.h>

#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/float_block.h"
#include "kernels/cpu/loops.h"

namespace eagerpipe::cpu {
namespace {

constexpr int64_t kTile = 512;    // rows and columns of output that one thread computes at a time
constexpr int64_t kDepth = 4096;  // bounds the widened copies of BF16 inputs

// Equal pieces of at most kTile, so that threads finish together.
int64_t TileSize(int64_t extent) { return RoundUp(CeilDiv(extent, CeilDiv(extent, kTile)), 16); }

Rectangle Oriented(const Rectangle& part, bool transposed) {
  return transposed ? Rectangle{part.col, part.row, part.cols, part.rows} : part;
}

}  // namespace

void Matmul(Tensor out, Tensor a, Tensor b, const MatmulOptions& options) {
  const int64_t depth = options.transpose_a ? a.rows : a.cols;
  CHECK_EQ(depth, options.transpose_b ? b.cols : b.rows);
  CHECK_EQ(out.rows, options.transpose_a ? a.cols : a.rows);
  CHECK_EQ(out.cols, options.transpose_b ? b.rows : b.cols);
  const int64_t tile_rows = TileSize(out.rows), tile_cols = TileSize(out.cols);
  const int64_t tiles_across = CeilDiv(out.cols, tile_cols);
  ParallelPieces(CeilDiv(out.rows, tile_rows) * tiles_across, 1, [&](int64_t index, int64_t /*end*/) {
    thread_local std::vector<float> a_buffer, b_buffer, out_buffer;
    const int64_t row = index / tiles_across * tile_rows, col = index % tiles_across * tile_cols;
    const Rectangle tile{row, col, std::min(tile_rows, out.rows - row), std::min(tile_cols, out.cols - col)};
    const FloatBlock sums = OutputBlock(out, tile, out_buffer);
    if (!options.addend.empty()) CopyIntoBlock(sums, options.addend, tile);
    for (int64_t done = 0; done < depth; done += kDepth) {
      const int64_t count = std::min(kDepth, depth - done);
      Gemm(sums, 1, LoadBlock(a, Oriented({row, done, tile.rows, count}, options.transpose_a), a_buffer),
           options.transpose_a,
           LoadBlock(b, Oriented({done, col, count, tile.cols}, options.transpose_b), b_buffer),
           options.transpose_b, done == 0 && options.addend.empty() ? 0 : 1);
    }
    StoreBlock(out, tile, sums);
  });
}

}  // namespace eagerpipe::cpu
