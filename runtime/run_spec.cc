#include "runtime/run_spec.h"

#include "kernels/device/status.h"

namespace eagerpipe {

absl::Status CheckBatchSize(const RunSpec& spec) {
  constexpr int64_t kMaxMicroBatchTokens = 1 << 22, kMaxStepTokens = 1 << 28;
  if (spec.shape().tokens() > kMaxMicroBatchTokens) {
    return Invalid("--micro-batch-size %d x --seq-length %d passes the limit of %d tokens in a micro-batch",
                   spec.micro_batch_size, spec.seq, kMaxMicroBatchTokens);
  }
  if (spec.tokens_per_step() > kMaxStepTokens) {
    return Invalid("%d micro-batches of %d tokens pass the limit of %d tokens in a step", spec.micro_batches,
                   spec.shape().tokens(), kMaxStepTokens);
  }
  if (spec.fp8) {
    const AttentionShape shape = spec.shape();
    for (const auto& [name, size] : {std::pair<const char*, int64_t>("the hidden size", spec.model.hidden),
                                     {"the MLP's size", spec.model.ffn},
                                     {"the queries' width", shape.query_width()},
                                     {"the keys' and values' width", 2 * shape.kv_width()},
                                     {"the tokens in a micro-batch", shape.tokens()}}) {
      if (size % kFp8Multiple != 0)
        return Invalid("--precision fp8 needs %s (%d) to be a multiple of %d", name, size, kFp8Multiple);
    }
  }
  return CheckSequence(spec.model, spec.seq);
}

}  // namespace eagerpipe
