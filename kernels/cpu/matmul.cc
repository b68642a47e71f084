#include <glog/logging.h>

#include <algorithm>
#include <utility>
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

// A matmul as tiles of its output, each of which one thread computes.
class TiledMatmul {
 public:
  TiledMatmul(Tensor out, const Operand& a, const Operand& b, const MatmulOptions& options)
      : out_(out),
        a_(a),
        b_(b),
        options_(options),
        depth_(options.transpose_a ? a.plain.rows : a.plain.cols),
        tile_rows_(TileSize(out.rows)),
        tile_cols_(TileSize(out.cols)) {
    CHECK_EQ(depth_, options.transpose_b ? b.plain.cols : b.plain.rows);
    CHECK_EQ(out.rows, options.transpose_a ? a.plain.cols : a.plain.rows);
    CHECK_EQ(out.cols, options.transpose_b ? b.plain.rows : b.plain.cols);
  }

  int64_t tiles() const { return CeilDiv(out_.rows, tile_rows_) * tiles_across(); }

  void ComputeTile(int64_t index) const {
    thread_local std::vector<float> a_buffer, b_buffer, out_buffer;
    const int64_t row = index / tiles_across() * tile_rows_, col = index % tiles_across() * tile_cols_;
    const Rectangle tile{row, col, std::min(tile_rows_, out_.rows - row),
                         std::min(tile_cols_, out_.cols - col)};
    const FloatBlock sums = OutputBlock(out_, tile, out_buffer);
    if (!options_.addend.empty()) CopyIntoBlock(sums, options_.addend, tile);
    for (int64_t done = 0; done < depth_; done += kDepth) {
      const int64_t count = std::min(kDepth, depth_ - done);
      const Factor left = LoadFactor(a_, options_.transpose_a, {row, done, tile.rows, count}, a_buffer);
      const Factor right = LoadFactor(b_, !options_.transpose_b, {col, done, tile.cols, count}, b_buffer);
      Gemm(sums, options_.scale, left.block, left.depth_is_rows, right.block, !right.depth_is_rows,
           done == 0 && options_.addend.empty() ? 0 : 1);
    }
    if (!options_.bias.empty())
      AddToEachRow(sums, LoadBlock(options_.bias, {0, col, 1, tile.cols}, a_buffer));
    StoreBlock(out_, tile, sums);
  }

 private:
  int64_t tiles_across() const { return CeilDiv(out_.cols, tile_cols_); }

  Tensor out_;
  Operand a_, b_;
  MatmulOptions options_;
  int64_t depth_, tile_rows_, tile_cols_;
};

void ComputeAll(const std::vector<TiledMatmul>& matmuls) {
  std::vector<std::pair<const TiledMatmul*, int64_t>> tiles;
  for (const TiledMatmul& matmul : matmuls) {
    for (int64_t tile = 0; tile < matmul.tiles(); ++tile) tiles.emplace_back(&matmul, tile);
  }
  ParallelChunks(std::ssize(tiles), 1, [&](int64_t index, int64_t /*end*/) {
    tiles[index].first->ComputeTile(tiles[index].second);
  });
}

}  // namespace

void Matmul(Tensor out, const Operand& a, const Operand& b, const MatmulOptions& options) {
  ComputeAll({{out, a, b, options}});
}

void GroupedMatmul(const GroupedOperands& operands) {
  const auto& [pass, out, a, b, offsets, accumulate] = operands;
  std::vector<TiledMatmul> matmuls;
  for (int expert = 0; expert < operands.experts(); ++expert) {
    const int64_t first = offsets.As<int32_t>()[expert], rows = offsets.As<int32_t>()[expert + 1] - first;
    const Tensor weight = (pass == GroupedPass::kWeightGrad ? out : b).Part({expert, operands.experts()});
    if (rows == 0) {
      if (pass == GroupedPass::kWeightGrad && !accumulate) std::fill_n(weight.As<float>(), weight.size(), 0);
    } else if (pass == GroupedPass::kWeightGrad) {
      matmuls.push_back({weight,
                         a.Rows(first, rows),
                         b.Rows(first, rows),
                         {.transpose_a = true, .addend = accumulate ? weight : Tensor()}});
    } else {
      matmuls.push_back({out.Rows(first, rows),
                         a.Rows(first, rows),
                         weight,
                         {.transpose_b = pass == GroupedPass::kForward}});
    }
  }
  ComputeAll(matmuls);
}

}  // namespace eagerpipe::cpu
