#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/quantize.cuh"

namespace eagerpipe::cuda {
namespace {

// An item is a pack from the first half of a head, with its partner from the second half.
template <typename T>
struct RopeItem {
  T* out;
  const T* qkv;
  const float* table;
  AttentionShape shape;
  int packs_per_half;
  float direction;

  __device__ void operator()(int64_t row, int item) const {
    const int head = item / packs_per_half, offset = item % packs_per_half * kPack;
    const int half = shape.head_dim / 2, available = half - offset;
    const int64_t at = row * shape.qkv_width() + head * shape.head_dim + offset;
    Pack first = Load(qkv + at, available), second = Load(qkv + at + half, available);
    if (head < shape.heads + shape.kv_heads) {
      const float* angles = table + static_cast<int>(row) % shape.seq * int64_t{shape.head_dim} + offset;
      const Pack cosine = Load(angles, available), sine = Load(angles + half, available);
#pragma unroll
      for (int i = 0; i < kPack; ++i) Rotate(cosine[i], direction * sine[i], first[i], second[i]);
    }
    Store(out + at, available, first);
    Store(out + at + half, available, second);
  }
};

template <typename T>
struct SwiGluItem {
  T* out;
  const T* gate_up;
  int width;

  __device__ void operator()(int64_t row, int item) const {
    const int column = item * kPack, available = width - column;
    const T* gates = gate_up + row * 2 * width + column;
    Pack gate = Load(gates, available);
    const Pack up = Load(gates + width, available);
#pragma unroll
    for (int i = 0; i < kPack; ++i) gate[i] = SwiGluValue(gate[i], up[i]);
    Store(out + row * width + column, available, gate);
  }
};

template <typename T>
struct SwiGluBackwardItem {
  T* gate_up;
  const T* dout;
  int width;

  __device__ void operator()(int64_t row, int item) const {
    const int column = item * kPack, available = width - column;
    T* gates = gate_up + row * 2 * width + column;
    Pack gate = Load(gates, available), up = Load(gates + width, available);
    const Pack from = Load(dout + row * width + column, available);
#pragma unroll
    for (int i = 0; i < kPack; ++i) SwiGluGradient(from[i], gate[i], up[i]);
    Store(gates, available, gate);
    Store(gates + width, available, up);
  }
};

// The forward pass has one part, and the backward pass two: the gates' gradients and the ups'.
template <bool kBackward>
struct SwiGluSource {
  static constexpr int kParts = kBackward ? 2 : 1;

  struct Loaded {
    Bf16Pack gate, up, dout;
  };

  const __nv_bfloat16 *gate_up, *dout;
  int64_t width;

  __device__ Loaded Load(int64_t row, int column) const {
    const __nv_bfloat16* gates = gate_up + row * 2 * width + column;
    return {LoadWhole(gates), LoadWhole(gates + width),
            kBackward ? LoadWhole(dout + row * width + column) : Bf16Pack{}};
  }

  __device__ void Compute(const Loaded& loaded, int64_t /*row*/, int /*column*/, Pack* out) const {
    Pack gate = Widen(loaded.gate), up = Widen(loaded.up);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if constexpr (kBackward) {
        SwiGluGradient(loaded.dout[i], gate[i], up[i]);
      } else {
        gate[i] = SwiGluValue(gate[i], up[i]);
      }
    }
    out[0] = gate;
    if constexpr (kBackward) out[1] = up;
  }
};

template <typename T>
struct GeluPack {
  T* out;
  const T* x;

  __device__ void operator()(int64_t at, int64_t available) const {
    Pack pack = Load(x + at, available);
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack[i] = GeluValue(pack[i]);
    Store(out + at, available, pack);
  }
};

}  // namespace

void Rope(const Context& context, Tensor out, Tensor qkv, Tensor table, const AttentionShape& shape,
          bool inverse) {
  const auto packs_per_half = static_cast<int>(CeilDiv(shape.head_dim / 2, kPack));
  const int64_t heads = shape.heads + shape.kv_heads * (out.data == qkv.data ? 1 : 2);
  WithElementType(qkv, [&]<typename T>() {
    ForEachItem(context, qkv.rows, heads * packs_per_half,
                RopeItem<T>{out.As<T>(), qkv.As<T>(), table.As<float>(), shape, packs_per_half,
                            inverse ? -1.0F : 1.0F});
  });
}

void SwiGlu(const Context& context, const Operand& operand, Tensor gate_up) {
  const Tensor out = operand.plain;
  if (operand.is_fp8())
    return QuantizeFrom(context, operand,
                        SwiGluSource<false>{gate_up.As<__nv_bfloat16>(), nullptr, out.cols});
  WithElementType(out, [&]<typename T>() {
    ForEachItem(context, out.rows, CeilDiv(out.cols, kPack),
                SwiGluItem<T>{out.As<T>(), gate_up.As<T>(), static_cast<int>(out.cols)});
  });
}

void SwiGluBackward(const Context& context, const Operand& operand, Tensor dout) {
  const Tensor gate_up = operand.plain;
  if (operand.is_fp8()) {
    return QuantizeFrom(context, operand,
                        SwiGluSource<true>{gate_up.As<__nv_bfloat16>(), dout.As<__nv_bfloat16>(), dout.cols});
  }
  WithElementType(dout, [&]<typename T>() {
    ForEachItem(context, dout.rows, CeilDiv(dout.cols, kPack),
                SwiGluBackwardItem<T>{gate_up.As<T>(), dout.As<T>(), static_cast<int>(dout.cols)});
  });
}

void Gelu(const Context& context, Tensor out, Tensor x) {
  WithElementType(x,
                  [&]<typename T>() { ForEachPack(context, x.size(), GeluPack<T>{out.As<T>(), x.As<T>()}); });
}

}  // namespace eagerpipe::cuda
