#include <algorithm>

#include "models/layer.h"
#include "models/linear.h"
#include "models/norm.h"

namespace eagerpipe {
namespace {

// The final norm, the output projection and the loss. Logits are too large to keep, so `BackwardInput` does
// all the work, a chunk of tokens at a time, and the other two passes are empty.
class HeadLayer final : public Layer {
 public:
  HeadLayer(const ModelContext& context, int layer)
      : context_(context),
        norm_(context, layer),
        weight_(context.parameters.Get(layer, Role::kOut)),
        out_(weight_, context.parameters.Get(layer, Role::kOutBias), ChunkTokens()) {}

  void AllocateScratch(Arena& arena) override {
    const int64_t tokens = context_.shape.tokens();
    statistics_ = arena.Allocate(DType::kF32, context_.own_tokens(), 2);
    if (context_.is_sliced()) log_sums_ = arena.Allocate(DType::kF32, context_.tensor.count, ChunkTokens());
    normed_ = arena.Allocate(context_.dtype, tokens, out_.inputs());
    logits_ = arena.Allocate(context_.dtype, ChunkTokens(), out_.outputs());
    out_.AllocateScratch(arena);
    out_.AllocateSaved(arena, 1);
  }

  void Forward(const Pass& pass, Tensor x, Tensor /*y*/) override {
    if (pass.data.loss_only) RunChunks(pass, x);
  }

  void BackwardInput(const Pass& pass, Tensor x, Tensor /*dy*/, Tensor dx) override {
    RunChunks(pass, x);
    norm_.Backward(pass, dx, x, statistics_, normed_);
  }

  void BackwardWeight(const Pass& /*pass*/, Tensor /*dy*/) override {}

 private:
  void RunChunks(const Pass& pass, Tensor x) {
    // A tied weight may have come from another rank during this step.
    if (weight_.spec->is_tied_copy && (!pass.accumulate || pass.data.loss_only))
      pass.ops.Quantize(weight_.operand);
    norm_.Forward(pass, normed_, x, statistics_);
    for (int64_t first = 0; first < normed_.rows; first += logits_.rows) {
      const int64_t count = std::min(logits_.rows, normed_.rows - first);
      const Operand normed = out_.Input(normed_.Rows(first, count), 0),
                    logits = out_.OutputGrad(logits_.Rows(0, count), 0);
      pass.ops.Quantize(normed);
      out_.Forward(pass.ops, logits.plain, normed);
      pass.Show(Spot::kWide, logits.plain, logits_.cols - held().rows);
      pass.ops.CrossEntropy(logits,
                            {pass.data.loss_sum, pass.data.targets.Rows(first, count), held().rows,
                             pass.data.loss_scale, held().first_row, ShareLogSums(pass, logits.plain)});
      if (pass.data.loss_only) continue;
      pass.ShowGradient(Spot::kWide, logits.plain, logits_.cols - held().rows);
      out_.BackwardWeight(pass.ops, normed, logits, pass.accumulate || first > 0);
      out_.BackwardInput(pass.ops, normed.plain, logits);  // the chunk's gradient replaces it
    }
  }

  // This rank's part of the vocabulary.
  const Block& held() const { return weight_.slice.blocks[0]; }

  // All that slices of the vocabulary need to know of each other.
  Tensor ShareLogSums(const Pass& pass, Tensor logits) const {
    if (!context_.is_sliced()) return {};
    const Tensor all{log_sums_.data, DType::kF32, log_sums_.rows, logits.rows};
    pass.ops.LogSumExp(all.Part(context_.tensor), logits, held().rows);
    pass.group->AllGather(all, all.Part(context_.tensor));
    return all;
  }

  // Each chunk reads and writes the whole FP32 weight gradient, so chunks are as large as is reasonable.
  int64_t ChunkTokens() const {
    constexpr int64_t kMostTokens = 1 << 16, kLogitsBytes = int64_t{2} << 30;
    const int64_t tokens = context_.shape.tokens();
    const int64_t most = std::clamp(kLogitsBytes / (weight_.weight.rows * SizeOf(context_.dtype)),
                                    kFewestHeadChunkTokens, kMostTokens);
    return std::min(tokens, RoundUp(CeilDiv(tokens, CeilDiv(tokens, most)), 256));
  }

  ModelContext context_;
  Norm norm_;
  const Parameter& weight_;
  Linear out_;
  Tensor statistics_, normed_, logits_, log_sums_;  // scratch
};

}  // namespace

std::unique_ptr<Layer> CreateHead(const ModelContext& context, int layer) {
  return std::make_unique<HeadLayer>(context, layer);
}

}  // namespace eagerpipe
