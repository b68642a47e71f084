#include "runtime/run_spec.h"

#include "kernels/device/status.h"
#include "models/sharding.h"

namespace eagerpipe {

absl::Status CheckBatchSize(const RunSpec& spec) {
  constexpr int64_t kMaxMicroBatchTokens = 1 << 22, kMaxStepTokens = 1 << 28;
  if (spec.shape().tokens() > kMaxMicroBatchTokens) {
    return Invalid("--micro-batch-size %d x --seq-length %d passes the limit of %d tokens in a micro-batch",
                   spec.micro_batch_size, spec.seq, kMaxMicroBatchTokens);
  }
  if (spec.samples_per_replica() * spec.seq > kMaxStepTokens) {
    return Invalid("%d micro-batches of %d tokens pass the limit of %d tokens in a step", spec.micro_batches,
                   spec.shape().tokens(), kMaxStepTokens);
  }
  EP_RETURN_IF_ERROR(CheckTensorRanks(spec.model, spec.shape().tokens(), spec.tensor_ranks));
  if (spec.fp8) {
    const AttentionShape shape = spec.shape();
    for (const auto& [name, size] : {std::pair<const char*, int64_t>("the hidden size", spec.model.hidden),
                                     {"the MLP's size", spec.model.ffn / spec.tensor_ranks},
                                     {"the queries' width", shape.query_width()},
                                     {"the keys' and values' width", 2 * shape.kv_width()},
                                     {"the tokens in a micro-batch", shape.tokens()}}) {
      if (size % kFp8Multiple != 0)
        return Invalid("--precision fp8 needs %s (%d%s) to be a multiple of %d", name, size,
                       spec.tensor_ranks > 1 ? " on each tensor rank" : "", kFp8Multiple);
    }
  }
  return CheckSequence(spec.model, spec.seq);
}

}  // namespace eagerpipe
