#include <algorithm>

#include "absl/strings/str_format.h"
#include "models/layers/declaration.h"
#include "models/layers/linear.h"
#include "models/layers/norm.h"

namespace eagerpipe {
namespace {

// The final norm, the output projection and the loss. Logits are too large to keep, so `BackwardInput` does
// all the work, a chunk of tokens at a time, and the other two passes are empty.
class HeadLayer final : public Layer {
 public:
  HeadLayer(const HeadSpec& spec, const ModelContext& context, int layer)
      : context_(context),
        norm_(spec.norm, context, layer, "norm"),
        weight_(context.parameters.Get(layer, "out")),
        out_(context, layer, "out", ChunkTokens(), spec.logit_scale),
        reaches_norm_(context.config.TuningOf(layer).needs_input_grad || norm_.trains()) {}

  void AllocateScratch(Arena& arena) override {
    const int64_t tokens = context_.shape.tokens();
    statistics_ = arena.Allocate(DType::kF32, context_.own_tokens(), 2);
    if (context_.is_tensor_parallel())
      log_sums_ = arena.Allocate(DType::kF32, context_.tp.count, ChunkTokens());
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
    if (reaches_norm_) norm_.ReduceAndBackward(pass, dx, x, statistics_, normed_);
  }

  void BackwardWeight(const Pass& /*pass*/, Tensor /*dy*/) override {}

 private:
  void RunChunks(const Pass& pass, Tensor x) {
    // A tied weight may have come from another rank during this step.
    if (weight_.spec->alias_of && (!pass.accumulate || pass.data.loss_only))
      pass.ops.Quantize(weight_.operand);
    norm_.ForwardAndGather(pass, normed_, x, statistics_);
    for (int64_t first = 0; first < normed_.rows; first += logits_.rows) {
      const int64_t count = std::min(logits_.rows, normed_.rows - first);
      const Operand normed = out_.Input(normed_.Rows(first, count), 0),
                    logits = out_.OutputGrad(logits_.Rows(0, count), 0);
      pass.ops.Quantize(normed);
      out_.Forward(pass, logits.plain, normed);
      pass.Show(HookPoint::kInProjectionOutput, logits.plain, logits_.cols - held().rows);
      pass.ops.CrossEntropy(logits,
                            {pass.data.loss_sum, pass.data.targets.Rows(first, count), held().rows,
                             pass.data.loss_scale, held().first_row, GatherLogSums(pass, logits.plain)});
      if (pass.data.loss_only) continue;
      pass.ShowGradient(HookPoint::kInProjectionOutput, logits.plain, logits_.cols - held().rows);
      out_.BackwardWeight(pass.ops, normed, logits, pass.accumulate || first > 0);
      if (reaches_norm_) out_.BackwardInput(pass, normed.plain, logits);  // the chunk's gradient replaces it
    }
  }

  // This rank's part of the vocabulary.
  const Region& held() const { return weight_.shard.regions[0]; }

  // Each rank has a shard of the vocabulary. The softmax needs each token's log-sum-exp over every shard.
  Tensor GatherLogSums(const Pass& pass, Tensor logits) const {
    if (!context_.is_tensor_parallel()) return {};
    const Tensor all{log_sums_.data, DType::kF32, log_sums_.rows, logits.rows};
    pass.ops.LogSumExp(all.Part(context_.tp), logits, held().rows);
    pass.group->AllGather(all, all.Part(context_.tp));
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
  bool reaches_norm_;                               // the backward pass does
  Tensor statistics_, normed_, logits_, log_sums_;  // scratch
};

}  // namespace

LayerTraits DeclareTraits(const HeadSpec& /*spec*/, const ModelConfig& /*config*/) {
  return {.kind = "head",
          .hooked_modules = {{"norm", HookPoint::kInput, HookPoint::kNormOutput},
                             {"out", HookPoint::kNormOutput, HookPoint::kInProjectionOutput}},
          .mixer_quantizes = true};
}

Fields DeclareFields(const HeadSpec& spec, const ModelConfig& /*config*/) {
  const auto& [norm, module, logit_scale] = spec;
  Fields fields = {{"logit_scale", absl::StrFormat("%.9g", logit_scale)}};
  AddNormFields("final_norm", norm, fields);
  return fields;
}

void DeclareParameters(const HeadSpec& spec, const ModelConfig& config, ParameterList& list) {
  list.AddNorm("norm", spec.norm);
  const int embedding = list.IndexOfEmbedding();
  ParameterSpec& out = list.AddVocabularyMatrix("out", spec.module);
  out.is_matmul_weight = true;
  if (config.tied_embeddings) out.alias_of = embedding;
}

LayerWork DeclareWork(const HeadSpec& /*spec*/, const WorkInputs& inputs) {
  const auto& [config, tuning, shape] = inputs;
  const auto tokens = static_cast<double>(shape.tokens());
  const double hidden = config.hidden, vocabulary = config.vocabulary;
  const double matmuls = 1 + (tuning.frozen.contains("out") ? 0 : 1) +
                         (tuning.needs_input_grad || !tuning.frozen.contains("norm") ? 1 : 0);
  return {
      .input_grad = {.matmul_flops = 2 * matmuls * tokens * hidden * vocabulary,
                     .moved_elements = tokens * (5 * hidden + 3 * vocabulary),
                     .collectives = 2,
                     .small_collectives = static_cast<int>(CeilDiv(shape.tokens(), kFewestHeadChunkTokens))},
      .sizes = absl::StrCat("vocabulary ", config.vocabulary)};
}

std::unique_ptr<Layer> BuildLayer(const HeadSpec& spec, const ModelContext& context, int layer) {
  return std::make_unique<HeadLayer>(spec, context, layer);
}

}  // namespace eagerpipe
