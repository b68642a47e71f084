#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace eagerpipe {

class Run;
struct StepRecord;
struct RunSummary;
struct Validation;

// Where a run's text goes. Every rank makes the calls, and the console decides which of them prints.
class Console {
 public:
  virtual ~Console() = default;

  // Whole lines.
  virtual void Print(const std::string& text) = 0;
  virtual void Warn(const std::vector<std::string>& warnings) = 0;

  // The model, the data and each rank's layers. With `loads_checkpoint`, the weights will be a checkpoint's.
  virtual void ShowStartUp(const Run& run, bool loads_checkpoint) = 0;

  // The run ends at `last_step`, unless it `stops` now.
  virtual void ShowStep(const Run& run, const StepRecord& record, int64_t last_step, bool stops) = 0;

  // `when` is as in "step 100".
  virtual void ShowValidation(const std::string& when, const Validation& validation) = 0;

  virtual void ShowSummary(const Run& run, const RunSummary& summary) = 0;
};

}  // namespace eagerpipe
