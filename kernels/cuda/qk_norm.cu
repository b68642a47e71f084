// The RMSNorm over all of a token's query heads, and that over all its key heads.
#include "kernels/cuda/common/elementwise.cuh"
#include "kernels/cuda/common/reduce.cuh"

namespace eagerpipe::cuda {
namespace {

// A pack of a row of qkv. Queries, keys and values each start a new one, so no pack holds two of them.
struct QkvPack {
  __device__ QkvPack(const AttentionShape& shape, int item) {
    const auto queries = static_cast<int>(shape.query_width()), keys = static_cast<int>(shape.kv_width());
    const int query_packs = (queries + kPack - 1) / kPack, key_packs = (keys + kPack - 1) / kPack;
    part = item < query_packs ? 0 : item < query_packs + key_packs ? 1 : 2;
    const int offset = (part == 0 ? item : item - query_packs - (part - 1) * key_packs) * kPack;
    column = (part == 0 ? 0 : queries + (part - 1) * keys) + offset;
    available = (part == 0 ? queries : keys) - offset;
  }

  int part;  // 0 for queries, 1 for keys, 2 for values
  int column, available;
};

int64_t QkvPacks(const AttentionShape& shape, int kv_parts) {
  return CeilDiv(shape.query_width(), kPack) + kv_parts * CeilDiv(shape.kv_width(), kPack);
}

// One block for each token. `weight` may be null.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    QkDotsKernel(float2* dots, const T* qkv, const T* other, const T* weight, const AttentionShape shape,
                 int packs) {
  const int64_t start = blockIdx.x * shape.qkv_width();
  float2 mine{0, 0};
  for (int item = static_cast<int>(threadIdx.x); item < packs; item += kThreads) {
    const QkvPack at(shape, item);
    const Pack x = Load(qkv + start + at.column, at.available),
               y = Load(other + start + at.column, at.available);
    const Pack gains = weight == nullptr ? Pack{} : Load(weight + at.column, at.available);
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) dot += x[i] * y[i] * (weight == nullptr ? 1 : gains[i]);
    (at.part == 0 ? mine.x : mine.y) += dot;
  }
  const float2 total =
      BlockAllReduce<kThreads>(mine, [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; });
  if (threadIdx.x == 0) dots[blockIdx.x] = total;
}

template <typename T>
struct QkNormArguments {
  explicit QkNormArguments(const QkNormTensors& tensors)
      : norm(tensors),
        qkv(tensors.qkv.As<T>()),
        weight(tensors.weight.As<T>()),
        squares(tensors.squares.As<float>()) {}

  __device__ float InverseRms(int64_t token, int part) const {
    return rsqrtf(norm.MeanOf(squares, token, part) + norm.epsilon);
  }

  QkNormTensors norm;
  T* qkv;
  const T* weight;
  const float* squares;
};

template <typename T>
struct QkNormItem {
  T* out;
  QkNormArguments<T> args;

  __device__ void operator()(int64_t token, int item) const {
    const QkvPack at(args.norm.shape, item);
    const int64_t index = token * args.norm.qkv.cols + at.column;
    Pack x = Load(args.qkv + index, at.available);
    if (at.part < 2) {
      const float inv_rms = args.InverseRms(token, at.part);
      const Pack weight = Load(args.weight + at.column, at.available);
#pragma unroll
      for (int i = 0; i < kPack; ++i) x[i] = x[i] * inv_rms * weight[i];
    }
    Store(out + index, at.available, x);
  }
};

// Row g of `partial_dweight` gets the sum over tokens g, g + groups, and so on.
template <typename T>
struct QkNormBackwardItem {
  float* partial_dweight;
  QkNormArguments<T> args;
  const T* dout;
  const float* dots;
  int64_t groups;

  __device__ void operator()(int64_t group, int item) const {
    const QkNormTensors& norm = args.norm;
    const QkvPack at(norm.shape, item);
    const bool is_normed = at.part < 2;
    const Pack weight = is_normed ? Load(args.weight + at.column, at.available) : Pack{};
    Pack dweight = {};
    for (int64_t token = group; token < norm.qkv.rows; token += groups) {
      const int64_t index = token * norm.qkv.cols + at.column;
      Pack dy = Load(dout + index, at.available);
      if (is_normed) {
        Pack x = Load(args.qkv + index, at.available);
        const float inv_rms = args.InverseRms(token, at.part);
        const float along_x = inv_rms * norm.MeanOf(dots, token, at.part);
        x.Scale(inv_rms);
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          dweight[i] += dy[i] * x[i];
          dy[i] = inv_rms * (dy[i] * weight[i] - x[i] * along_x);
        }
      }
      Store(args.qkv + index, at.available, dy);
    }
    if (is_normed) Store(partial_dweight + group * norm.weight.cols + at.column, at.available, dweight);
  }
};

}  // namespace

void QkDots(const Context& context, Tensor dots, Tensor qkv, Tensor other, Tensor weight,
            const AttentionShape& shape) {
  WithElementType(qkv, [&]<typename T>() {
    QkDotsKernel<T><<<static_cast<unsigned>(qkv.rows), kThreads, 0, context.stream>>>(
        dots.As<float2>(), qkv.As<T>(), other.As<T>(), weight.As<T>(), shape,
        static_cast<int>(QkvPacks(shape, 1)));
  });
}

void QkNorm(const Context& context, Tensor out, const QkNormTensors& norm) {
  WithElementType(out, [&]<typename T>() {
    ForEachItem(context, out.rows, QkvPacks(norm.shape, 2),
                QkNormItem<T>{out.As<T>(), QkNormArguments<T>(norm)});
  });
}

void QkNormBackward(const Context& context, const QkNormTensors& norm, Tensor dout, Tensor dots,
                    Tensor dweight, bool accumulate) {
  const int64_t groups = PartialRowsFor(dout.rows);
  auto* partial = context.workspace.As<float>();
  WithElementType(dout, [&]<typename T>() {
    ForEachItem(
        context, groups, QkvPacks(norm.shape, 2),
        QkNormBackwardItem<T>{partial, QkNormArguments<T>(norm), dout.As<T>(), dots.As<float>(), groups});
  });
  SumPartialRows(context, {dweight}, partial, static_cast<int>(groups), accumulate);
}

}  // namespace eagerpipe::cuda
