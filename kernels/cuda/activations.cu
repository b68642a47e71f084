#include "kernels/cuda/common/elementwise.cuh"
#include "kernels/cuda/common/warp_lanes.cuh"
#include "kernels/cuda/quantize.cuh"

namespace eagerpipe::cuda {
namespace {

// An item is a pack from the first half of a head's rotary part, with its partner from the second half. After
// those come the packs of the rest of the head, if it is to be copied.
template <typename T>
struct RopeItem {
  T* out;
  const T* qkv;
  const float* table;
  AttentionShape shape;
  int half, packs_per_half, items_per_head;
  float direction;

  __device__ void operator()(int64_t row, int item) const {
    const int head = item / items_per_head, pack = item % items_per_head;
    const int64_t start = row * shape.qkv_width() + head * shape.head_dim;
    if (pack >= packs_per_half) {
      const int column = 2 * half + (pack - packs_per_half) * kPack, rest = shape.head_dim - column;
      return Store(out + start + column, rest, Load(qkv + start + column, rest));
    }
    const int offset = pack * kPack, available = half - offset;
    const int64_t at = start + offset;
    Pack first = Load(qkv + at, available), second = Load(qkv + at + half, available);
    if (head < shape.heads + shape.kv_heads) {
      const float* angles = table + static_cast<int>(row) % shape.seq * int64_t{2} * half + offset;
      const Pack cosine = Load(angles, available), sine = Load(angles + half, available);
#pragma unroll
      for (int i = 0; i < kPack; ++i) Rotate(cosine[i], direction * sine[i], first[i], second[i]);
    }
    Store(out + at, available, first);
    Store(out + at + half, available, second);
  }
};

template <typename T, typename Formula>
struct GluItem {
  T* out;
  const T* gate_up;
  int width;
  RowWeights weights;

  __device__ void operator()(int64_t choice, int item) const {
    const int column = item * kPack, available = width - column;
    const int64_t row = weights.RowOf(choice);
    const T* gates = gate_up + row * 2 * width + column;
    Pack gate = Load(gates, available);
    const Pack up = Load(gates + width, available);
    const float weight = weights.Of(choice);
#pragma unroll
    for (int i = 0; i < kPack; ++i) gate[i] = weight * Formula::Value(gate[i], up[i]);
    Store(out + row * width + column, available, gate);
  }
};

template <typename T, typename Formula>
struct GluBackwardItem {
  T* gate_up;
  const T* dout;
  int width;

  // Returns this pack's term of the gradient of `weight`.
  __device__ float operator()(int64_t row, int item, float weight = 1) const {
    const int column = item * kPack, available = width - column;
    T* gates = gate_up + row * 2 * width + column;
    Pack gate = Load(gates, available), up = Load(gates + width, available);
    const Pack from = Load(dout + row * width + column, available);
    float dweight = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      dweight += from[i] * Formula::Value(gate[i], up[i]);
      Formula::Gradient(weight * from[i], gate[i], up[i]);
    }
    Store(gates, available, gate);
    Store(gates + width, available, up);
    return dweight;
  }
};

template <typename T, typename Formula>
struct WeightedGluBackwardItem {
  GluBackwardItem<T, Formula> pack;
  RowWeights weights;
  float* dweights;

  __device__ void operator()(const WarpLanes& lanes, int64_t choice) const {
    const int64_t row = weights.RowOf(choice);
    const float weight = weights.Of(choice);
    float dweight = 0;
    for (int item = lanes.index; item * kPack < pack.width; item += kWarp) dweight += pack(row, item, weight);
    dweight = lanes.Sum(dweight);
    if (lanes.index == 0) dweights[choice] = dweight;
  }
};

// The forward pass has one part, and the backward pass two: the gates' gradients and the ups'.
template <typename Formula, bool kBackward>
struct GluSource {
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
        Formula::Gradient(loaded.dout[i], gate[i], up[i]);
      } else {
        gate[i] = Formula::Value(gate[i], up[i]);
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
  const bool copies = out.data != qkv.data;
  const auto half = static_cast<int>(table.cols / 2), packs_per_half = static_cast<int>(CeilDiv(half, kPack));
  const int items_per_head =
      packs_per_half + (copies ? static_cast<int>(CeilDiv(shape.head_dim - table.cols, kPack)) : 0);
  const int64_t heads = shape.heads + shape.kv_heads * (copies ? 2 : 1);
  WithElementType(qkv, [&]<typename T>() {
    ForEachItem(context, qkv.rows, heads * items_per_head,
                RopeItem<T>{out.As<T>(), qkv.As<T>(), table.As<float>(), shape, half, packs_per_half,
                            items_per_head, inverse ? -1.0F : 1.0F});
  });
}

void Glu(const Context& context, const Operand& operand, Tensor gate_up, GateActivation activation) {
  const Tensor out = operand.plain;
  if (!operand.is_fp8()) return WeightedGlu(context, out, gate_up, {}, activation);
  WithGluFormula(activation, [&]<typename Formula>() {
    QuantizeFrom(context, operand, GluSource<Formula, false>{gate_up.As<__nv_bfloat16>(), nullptr, out.cols});
  });
}

void WeightedGlu(const Context& context, Tensor out, Tensor gate_up, const RowWeights& weights,
                 GateActivation activation) {
  WithGluFormula(activation, [&]<typename Formula>() {
    WithElementType(out, [&]<typename T>() {
      ForEachItem(context, out.rows, CeilDiv(out.cols, kPack),
                  GluItem<T, Formula>{out.As<T>(), gate_up.As<T>(), static_cast<int>(out.cols), weights});
    });
  });
}

void WeightedGluBackward(const Context& context, Tensor gate_up, Tensor dweights, Tensor dout,
                         const RowWeights& weights, GateActivation activation) {
  WithGluFormula(activation, [&]<typename Formula>() {
    WithElementType(dout, [&]<typename T>() {
      ForEachWarp(
          context, dout.rows,
          WeightedGluBackwardItem<T, Formula>{
              {gate_up.As<T>(), dout.As<T>(), static_cast<int>(dout.cols)}, weights, dweights.As<float>()});
    });
  });
}

void GluBackward(const Context& context, const Operand& operand, Tensor dout, GateActivation activation) {
  const Tensor gate_up = operand.plain;
  WithGluFormula(activation, [&]<typename Formula>() {
    if (operand.is_fp8()) {
      return QuantizeFrom(
          context, operand,
          GluSource<Formula, true>{gate_up.As<__nv_bfloat16>(), dout.As<__nv_bfloat16>(), dout.cols});
    }
    WithElementType(dout, [&]<typename T>() {
      ForEachItem(context, dout.rows, CeilDiv(dout.cols, kPack),
                  GluBackwardItem<T, Formula>{gate_up.As<T>(), dout.As<T>(), static_cast<int>(dout.cols)});
    });
  });
}

void Gelu(const Context& context, Tensor out, Tensor x) {
  WithElementType(x,
                  [&]<typename T>() { ForEachPack(context, x.size(), GeluPack<T>{out.As<T>(), x.As<T>()}); });
}

}  // namespace eagerpipe::cuda
