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
  return absl::OkStatus();
}

}  // namespace eagerpipe
