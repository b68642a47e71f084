#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/monitor/recorder.h"
#include "runtime/monitor/records.h"
#include "runtime/planner/layout.h"

namespace eagerpipe::monitor {

// One rank's part in watching a run. All ranks make the same calls, and get the same status.
class Monitor {
 public:
  // The references outlive this.
  Monitor(const RunSpec& spec, const Layout& layout, Peers& peers);

  // What the text of a monitor file selects in this run. As an edit, its steps count from `first_step` on.
  absl::StatusOr<Selection> Read(const std::string& text, int64_t first_step = 1) const;

  // Between steps. `folder` is rank 0's, and `trainer` outlives this.
  absl::Status Start(Trainer& trainer, Device& device, const std::filesystem::path& folder,
                     int64_t first_step);

  // Between steps, after `Start`.
  absl::Status Select(Selection selection);

  // It may measure the weights, and then waits for the device and for the tensor-parallel ranks.
  void BeforeStep(int64_t step);

  // Once the update has finished. Adds what rank 0 should print to `lines`. With `waits_for_files`, the
  // step's rows are written when it returns.
  absl::Status AfterStep(int64_t step, bool waits_for_files, std::vector<std::string>& lines);

  absl::Status Finish(std::vector<std::string>& lines);

 private:
  const RunSpec& spec_;
  const Layout& layout_;
  Peers& peers_;
  Catalogue catalogue_;
  Selection tracing_;
  std::optional<Selection> selection_;
  Trainer* trainer_ = nullptr;
  std::unique_ptr<Recorder> recorder_;
  std::optional<WeightFeatures> weight_features_;
  std::optional<Records> records_;  // on rank 0
  bool is_watching_ = false;
};

}  // namespace eagerpipe::monitor
