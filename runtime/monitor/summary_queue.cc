#include "runtime/monitor/summary_queue.h"

#include <glog/logging.h>

#include "runtime/base/status.h"

namespace eagerpipe::monitor {

absl::StatusOr<SummaryQueue> SummaryQueue::Create(Device& device, Stream& stream, Ops& ops,
                                                  int64_t most_values) {
  constexpr int64_t kDeviceValues = 1 << 15;
  SummaryQueue queue(stream, ops);
  queue.device_ = {nullptr, DType::kF64, kDeviceValues, 1};
  queue.host_ = {nullptr, DType::kF64, most_values, 1};
  EP_ASSIGN_OR_RETURN(queue.device_memory_, device.Allocate(queue.device_.bytes(), MemoryKind::kDevice));
  EP_ASSIGN_OR_RETURN(queue.host_memory_, device.Allocate(queue.host_.bytes(), MemoryKind::kPinnedHost));
  queue.device_.data = queue.device_memory_.get();
  queue.host_.data = queue.host_memory_.get();

  stream.Zero(queue.device_);
  queue.Add({.x = {queue.device_.Rows(kDeviceValues / 2, 0).data, DType::kF32, 1, 1}}, /*with_bins=*/false);
  queue.Drain();
  stream.Synchronize();
  return queue;
}

void SummaryQueue::BeginStep(float zero_below) {
  added_ = copied_ = 0;
  waiting_.clear();
  waiting_on_.clear();
  zero_below_ = zero_below;
}

int64_t SummaryQueue::Add(SummaryTask task, bool with_bins) {
  const int64_t values = kSummaryValues + (with_bins ? kSummaryBins : 0);
  const bool is_plain = task.y.empty();
  if (const auto found = waiting_on_.find(task.x.data); is_plain && found != waiting_on_.end()) {
    const SummaryTask& same = waiting_[found->second];
    if (same.x.size() == task.x.size()) return copied_ + (same.out.As<double>() - device_.As<double>());
  }
  CHECK_LE(added_ + values, host_.rows);
  if (added_ + values - copied_ > device_.rows) Drain();
  task.out = device_.Rows(added_ - copied_, values);
  if (is_plain) waiting_on_[task.x.data] = waiting_.size();
  waiting_.push_back(task);
  added_ += values;
  return added_ - values;
}

void SummaryQueue::Launch() {
  if (!waiting_.empty()) ops_->Summarize(waiting_, zero_below_);
  waiting_.clear();
  waiting_on_.clear();
}

void SummaryQueue::Drain() {
  Launch();
  if (added_ > copied_)
    stream_->Copy(host_.Rows(copied_, added_ - copied_), device_.Rows(0, added_ - copied_));
  copied_ = added_;
}

}  // namespace eagerpipe::monitor
