// Between a slice's fused tensors and the `KeyCache`.
#include "kernels/cuda/common/elementwise.cuh"

namespace eagerpipe::cuda {
namespace {

// One pack of a token's keys, or of its values, which follow them in the fused tensor.
struct KeyPack {
  __device__ KeyPack(const AttentionShape& shape, int item) {
    const auto width = static_cast<int>(shape.kv_width()), packs = (width + kPack - 1) / kPack;
    is_value = item >= packs;
    column = (item - (is_value ? packs : 0)) * kPack;
    available = width - column;
    fused_column = shape.query_width() + (is_value ? width : 0) + column;
  }

  template <typename T>
  __device__ T* In(const Tensor& keys, const Tensor& values, int64_t row) const {
    return (is_value ? values.Row<T>(row) : keys.Row<T>(row)) + column;
  }

  bool is_value;
  int column, available;
  int64_t fused_column;
};

int64_t PacksOfAToken(const AttentionShape& shape) { return 2 * CeilDiv(shape.kv_width(), kPack); }

template <typename T>
struct StoreKeysItem {
  Tensor qkv;
  KeyCache cache;
  AttentionShape shape;

  __device__ void operator()(int64_t token, int item) const {
    const KeyPack pack(shape, item);
    const int sequence = static_cast<int>(token) / shape.seq;
    const int row = static_cast<int>(token) + sequence * (shape.sample_length() - shape.seq) + cache.first;
    Store(pack.In<T>(cache.keys, cache.values, row), pack.available,
          Load(qkv.Row<T>(token) + pack.fused_column, pack.available));
  }
};

// A row is one of the `keys` of a sample that end with the slice's last.
template <typename T>
struct AddKeyGradientsItem {
  Tensor dqkv, dkeys, dvalues;
  KeyCache cache;
  const int32_t* positions;
  AttentionShape shape;
  int keys;

  __device__ void operator()(int64_t index, int item) const {
    const int sequence = static_cast<int>(index) / keys, first_token = sequence * shape.seq;
    const int key = cache.first + shape.seq - keys + static_cast<int>(index) % keys;
    if (positions != nullptr && key < cache.first - positions[first_token]) return;  // unwritten
    const KeyPack pack(shape, item);
    const int row = sequence * shape.sample_length() + key;
    float* sums = pack.In<float>(cache.dkeys, cache.dvalues, row);
    Pack sum = Load(sums, pack.available);
    sum += Load(pack.In<T>(dkeys, dvalues, row), pack.available);
    Store(sums, pack.available, sum);
    if (key >= cache.first)
      Store(dqkv.Row<T>(first_token + key - cache.first) + pack.fused_column, pack.available, sum);
  }
};

}  // namespace

void StoreKeys(const Context& context, const AttentionTensors& tensors, const AttentionShape& shape) {
  WithElementType(tensors.qkv, [&]<typename T>() {
    ForEachItem(context, shape.tokens(), PacksOfAToken(shape),
                StoreKeysItem<T>{tensors.qkv, tensors.cache, shape});
  });
}

void AddKeyGradients(const Context& context, Tensor dqkv, Tensor dkeys, Tensor dvalues,
                     const AttentionTensors& tensors, const AttentionShape& shape) {
  const int first = tensors.cache.first, keys = first + shape.seq - shape.FirstKey(first, first);
  WithElementType(dqkv, [&]<typename T>() {
    ForEachItem(context, int64_t{shape.batch} * keys, PacksOfAToken(shape),
                AddKeyGradientsItem<T>{dqkv, dkeys, dvalues, tensors.cache, tensors.positions.As<int32_t>(),
                                       shape, keys});
  });
}

}  // namespace eagerpipe::cuda
