#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/ops.h"

namespace eagerpipe::monitor {

// Gathers a step's summaries into few launches, and brings the results to the host in stream order. They pass
// through 256 KiB of device memory, however many there are.
class SummaryQueue {
 public:
  // For at most `most_values` of results a step. `ops` is bound to `stream`, and both outlive this. It runs
  // the kernels once, so nothing may be in flight.
  static absl::StatusOr<SummaryQueue> Create(Device& device, Stream& stream, Ops& ops, int64_t most_values);

  void BeginStep(float zero_below);

  // Gives the place of the result, and fills in `task.out`. The tensors stay as they are until `Launch`. A
  // task that repeats a waiting one shares its result.
  int64_t Add(SummaryTask task, bool with_bins);
  void Launch();

  // Launches what is left, and enqueues the copy of the results. `At` is valid once the stream has made it.
  void Drain();
  const double* At(int64_t place) const { return host_.Rows(place, 0).As<double>(); }

 private:
  SummaryQueue(Stream& stream, Ops& ops) : stream_(&stream), ops_(&ops) {}

  Stream* stream_;
  Ops* ops_;
  Memory device_memory_, host_memory_;
  Tensor device_, host_;            // F64 columns
  int64_t added_ = 0, copied_ = 0;  // values, in this step
  std::vector<SummaryTask> waiting_;
  std::unordered_map<const std::byte*, size_t> waiting_on_;  // a tensor's latest plain task in `waiting_`
  float zero_below_ = 0;
};

}  // namespace eagerpipe::monitor
