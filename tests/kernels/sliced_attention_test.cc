#include "tests/support/backend.h"
#include "tests/support/checks.h"

namespace eagerpipe {
namespace {

// Whole samples' inputs, on the host, and what attention makes of them.
struct Samples {
  Samples(const AttentionShape& sliced, const std::vector<int>& document_lengths) : shape(sliced) {
    Backend cpu(DeviceKind::kCpu);
    const int64_t tokens = shape.tokens() * shape.slices;
    qkv = cpu.Download(cpu.Random(DType::kF32, tokens, shape.qkv_width()));
    dout = cpu.Download(cpu.Random(DType::kF32, tokens, shape.query_width()));
    for (int i = 0, document = 0, position = 0; i < tokens && !document_lengths.empty(); ++i, ++position) {
      if (i % shape.sample_length() == 0 || position == document_lengths[document % document_lengths.size()])
        position = 0, ++document;
      positions.push_back(static_cast<float>(position));
    }
  }

  // Calls `body(index in the whole, index in the slice)` for each value of a tensor that is `width` wide.
  template <typename Body>
  static void ForEachInSlice(const AttentionShape& cut, int slice, int64_t width, Body body) {
    const int64_t run = cut.seq * width;
    for (int64_t i = 0; i < cut.batch * run; ++i) body((i / run * cut.slices + slice) * run + i % run, i);
  }

  // The outputs, and the gradients of `qkv`.
  std::array<std::vector<float>, 2> Attend(Backend& backend, DType dtype, int slices) const {
    AttentionShape cut = shape;
    std::tie(cut.seq, cut.slices) = std::pair(shape.sample_length() / slices, slices);
    const auto upload = [&](const std::vector<float>& whole, int slice, DType type, int64_t width) {
      std::vector<float> part(cut.tokens() * width);
      ForEachInSlice(cut, slice, width, [&](int64_t from, int64_t to) { part[to] = whole[from]; });
      return backend.Upload(type, cut.tokens(), width, part);
    };
    const auto download = [&](Tensor tensor, int slice, std::vector<float>& whole) {
      const std::vector<float> part = backend.Download(tensor);
      ForEachInSlice(cut, slice, tensor.cols, [&](int64_t to, int64_t from) { whole[to] = part[from]; });
    };
    const auto zeros = [&](DType type) {
      const Tensor tensor = backend.Uninitialized(type, cut.cache_rows(), cut.kv_width());
      backend.stream().Zero(tensor);
      return tensor;
    };
    KeyCache cache{zeros(dtype), zeros(dtype), zeros(DType::kF32), zeros(DType::kF32)};
    std::array results = {dout, qkv};
    std::vector<AttentionTensors> tensors;
    for (int slice = 0; slice < slices; ++slice, cache.first += cut.seq) {
      tensors.push_back({upload(qkv, slice, dtype, cut.qkv_width()),
                         backend.Output(dtype, cut.tokens(), cut.query_width()),
                         backend.Output(DType::kF32, 1, cut.tokens() * cut.heads),
                         positions.empty() ? Tensor() : upload(positions, slice, DType::kI32, 1), cache});
      backend.ops().Attention(tensors[slice], cut);
      download(tensors[slice].out, slice, results[0]);
    }
    for (int slice = slices - 1; slice >= 0; --slice) {
      const Tensor dqkv = backend.Output(dtype, cut.tokens(), cut.qkv_width());
      backend.ops().AttentionBackward(dqkv, upload(dout, slice, dtype, cut.query_width()), tensors[slice],
                                      cut);
      download(dqkv, slice, results[1]);
    }
    return results;
  }

  AttentionShape shape;
  std::vector<float> qkv, dout, positions;
};

class SlicedAttention : public OnEachDevice {
 protected:
  // In BF16 a GPU takes cuDNN: with lengths, ragged, or with a mask to be deterministic.
  static void ExpectSameAsWhole(const AttentionShape& shape, const std::vector<int>& document_lengths) {
    const Samples samples(shape, document_lengths);
    Backend cpu(DeviceKind::kCpu);
    const auto expected = samples.Attend(cpu, DType::kF32, 1);
    for (const auto& [dtype, deterministic] :
         {std::pair(DType::kF32, false), {DType::kBF16, false}, {DType::kBF16, true}}) {
      Backend backend(GetParam(), deterministic);
      const auto actual = samples.Attend(backend, dtype, shape.slices);
      for (const int result : {0, 1}) {
        EXPECT_LE(RelativeError(actual[result], expected[result]), dtype == DType::kF32 ? 2e-5 : 1e-2)
            << "result " << result << " at " << shape.seq << " tokens, deterministic " << deterministic;
      }
    }
  }
};

TEST_P(SlicedAttention, MatchesWholeSamplesAtTinySizes) {
  ExpectSameAsWhole({2, 3, 2, 1, 16, 0, 0, 3}, {});
  ExpectSameAsWhole({2, 3, 2, 1, 16, 0, 0, 3}, {1, 4, 2});
}

TEST_P(SlicedAttention, MatchesWholeSamplesWithWindowsAndDocuments) {
  ExpectSameAsWhole({3, 1, 3, 1, 6, 2, 0.3F, 4}, {});
  // Long enough that cuDNN is given only the keys near the window.
  ExpectSameAsWhole({2, 70, 1, 1, 16, 9, 0, 3}, {});
  ExpectSameAsWhole({1, 70, 1, 1, 16, 9, 0, 3}, {1, 205, 4});
  // More documents than ragged attention has entries, and a short one that crosses slices.
  std::vector<int> crowded(40, 1);
  crowded.insert(crowded.end(), {2, 9, 3});
  ExpectSameAsWhole({2, 48, 1, 1, 16, 0, 0, 2}, crowded);
  if (GetParam() == DeviceKind::kCuda && !IsEmulated()) {
    ExpectSameAsWhole({2, 256, 8, 2, 128, 0, 0, 5}, {});
    ExpectSameAsWhole({1, 200, 8, 2, 64, 300, 0, 5}, {450, 3, 30});
  }
}

EP_INSTANTIATE_ON_EACH_DEVICE(SlicedAttention);

}  // namespace
}  // namespace eagerpipe
