#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/common/pack.cuh"
#include "kernels/cuda/cuda_kernels.h"

// Quantising and transposing, fused onto the end of any elementwise computation.
namespace eagerpipe::cuda {

// A block takes a square tile; a thread takes one pack from each of four consecutive rows.
inline constexpr int kTile = 128, kRowsPerThread = 4;
inline constexpr int kTilePacks = kTile / kPack, kTileWords = kTile / kRowsPerThread;
inline constexpr int kTileThreads = kTilePacks * kTileWords;

using Bf16Pack = StoredPack<__nv_bfloat16>;

// FP8 operands have aligned rows of whole packs.
__device__ inline Bf16Pack LoadWhole(const __nv_bfloat16* from) {
  return *reinterpret_cast<const Bf16Pack*>(from);
}

// Rounds to BF16 first, as the unfused operations would.
template <__nv_fp8_interpretation_t kFormat>
__device__ uint2 EncodePack(const Pack& pack, float factor, float& largest) {
  uint32_t pairs[kPack / 2];
#pragma unroll
  for (int i = 0; i < kPack / 2; ++i) {
    const float2 pair = __bfloat1622float2(__floats2bfloat162_rn(pack[2 * i], pack[2 * i + 1]));
    largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    pairs[i] = __nv_cvt_float2_to_fp8x2({pair.x * factor, pair.y * factor}, __NV_SATFINITE, kFormat);
  }
  return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}

// Byte `column` of each of four words.
__device__ inline uint32_t GatherColumn(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int column) {
  const uint32_t select = column | (column + 4) << 4;
  return __byte_perm(__byte_perm(a, b, select), __byte_perm(c, d, select), 0x5410);
}

// `Source` has `kParts`, `Load(row, column)`, and `Compute(loaded, row, column, packs)`, which gives the pack
// at `column` of each of the operand's kParts equal runs of columns. All loads are issued before any is used.
template <__nv_fp8_interpretation_t kFormat, typename Source>
__global__ void __launch_bounds__(kTileThreads, 2) QuantizeKernel(const Operand out, const Source source) {
  constexpr int kParts = Source::kParts;
  // [column][four rows]. Words are swizzled by the column's pack, so that no two lanes share a bank.
  __shared__ alignas(8) uint32_t transposed[kParts][kTile][kTileWords];
  const int width = static_cast<int>(out.plain.cols) / kParts, tiles_across = (width + kTile - 1) / kTile;
  const int64_t tile_row = int64_t{blockIdx.x / tiles_across} * kTile;
  const int tile_column = static_cast<int>(blockIdx.x % tiles_across) * kTile;
  const int pack = static_cast<int>(threadIdx.x) % kTilePacks,
            word = static_cast<int>(threadIdx.x) / kTilePacks;
  const int64_t first_row = tile_row + word * kRowsPerThread;
  const int column = tile_column + pack * kPack;

  float largest = 0;
  if (first_row < out.plain.rows && column < width) {
    const float factor = out.scale->factor;
    decltype(source.Load(0, 0)) loaded[kRowsPerThread];
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) loaded[r] = source.Load(first_row + r, column);
    uint2 bytes[kParts][kRowsPerThread];
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
      Pack values[kParts];
      source.Compute(loaded[r], first_row + r, column, values);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        bytes[part][r] = EncodePack<kFormat>(values[part], factor, largest);
        *reinterpret_cast<uint2*>(out.by_rows + (first_row + r) * out.plain.cols + part * width + column) =
            bytes[part][r];
      }
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint2* rows = bytes[part];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        transposed[part][pack * kPack + i][word ^ 2 * pack] =
            GatherColumn(rows[0].x, rows[1].x, rows[2].x, rows[3].x, i);
        transposed[part][pack * kPack + 4 + i][word ^ 2 * pack] =
            GatherColumn(rows[0].y, rows[1].y, rows[2].y, rows[3].y, i);
      }
    }
  }
  // Magnitudes order as their bits do, and a maximum is the same in any order.
  const unsigned warp_largest = __reduce_max_sync(~0U, __float_as_uint(largest));
  auto* step_largest = reinterpret_cast<unsigned*>(&out.scale->largest);
  if (threadIdx.x % kWarp == 0 && warp_largest > __ldcg(step_largest)) atomicMax(step_largest, warp_largest);
  __syncthreads();

  // Now `pack` counts runs of eight rows, and `word` columns.
  if (tile_row + pack * kPack >= out.plain.rows) return;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
#pragma unroll
    for (int c = word; c < kTile; c += kTileWords) {
      if (tile_column + c >= width) break;
      uint8_t* to =
          out.by_columns + (part * width + tile_column + c) * out.column_stride + tile_row + pack * kPack;
      *reinterpret_cast<uint2*>(to) =
          *reinterpret_cast<const uint2*>(&transposed[part][c][2 * pack ^ 2 * (c / kPack)]);
    }
  }
}

template <typename Source>
void QuantizeFrom(const Context& context, const Operand& out, const Source& source) {
  const auto blocks =
      static_cast<unsigned>(CeilDiv(out.plain.rows, kTile) * CeilDiv(out.plain.cols / Source::kParts, kTile));
  if (out.format == Fp8Format::kE4M3) {
    QuantizeKernel<__NV_E4M3><<<blocks, kTileThreads, 0, context.stream>>>(out, source);
  } else {
    QuantizeKernel<__NV_E5M2><<<blocks, kTileThreads, 0, context.stream>>>(out, source);
  }
}

}  // namespace eagerpipe::cuda
