#include "runtime/data/batch.h"

#include <algorithm>

#include "runtime/base/status.h"

namespace eagerpipe {

absl::StatusOr<Batch> Batch::Create(Device& device, int micro_batches, int micro_batch_size, int seq) {
  Batch batch;
  batch.seq_ = seq;
  batch.micro_batch_tokens_ = int64_t{micro_batch_size} * seq;
  const int64_t tokens = micro_batches * batch.micro_batch_tokens_;
  EP_ASSIGN_OR_RETURN(batch.memory_,
                      device.Allocate((3 * tokens + 1) * SizeOf(DType::kI32), MemoryKind::kPinnedHost));
  const Tensor all{batch.memory_.get(), DType::kI32, 3 * tokens, 1};
  batch.tokens_ = all.Rows(0, tokens);
  batch.targets_ = all.Rows(tokens, tokens);
  batch.positions_ = all.Rows(2 * tokens, tokens);
  for (int64_t i = 0; i < tokens; ++i) batch.positions_.As<int32_t>()[i] = static_cast<int32_t>(i % seq);
  batch.loss_scale_ = {all.Rows(3 * tokens, 1).data, DType::kF32, 1, 1};
  return batch;
}

int64_t Batch::CountTargets() const {
  const std::span<const int32_t> targets(targets_.As<int32_t>(), targets_.rows);
  return std::ranges::count_if(targets, [](int32_t target) { return target >= 0; });
}

void Batch::ScaleLoss(int64_t targets) {
  *loss_scale_.As<float>() = 1 / static_cast<float>(std::max<int64_t>(targets, 1));
}

MicroBatch Batch::MicroBatchAt(int index) const {
  const int64_t first = index * micro_batch_tokens_;
  return {tokens_.Rows(first, micro_batch_tokens_), targets_.Rows(first, micro_batch_tokens_),
          positions_.Rows(first, micro_batch_tokens_), loss_scale_};
}

}  // namespace eagerpipe
