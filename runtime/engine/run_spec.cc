#include "runtime/engine/run_spec.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "models/layers/work.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

absl::Status CheckJobSize(const RunSpec& spec, int64_t tokens) {
  EP_RETURN_IF_ERROR(CheckTpSize(spec.model, tokens, spec.tp_size));
  return spec.fp8 ? CheckFp8Sizes(spec.model, tokens, spec.tp_size) : absl::OkStatus();
}

bool CanSlice(const RunSpec& spec, int slices) {
  return spec.seq % slices == 0 &&
         CheckJobSize(spec, int64_t{spec.micro_batch_size} * (spec.seq / slices)).ok();
}

}  // namespace

std::vector<ScheduleChoice> RunSpec::Schedules() const {
  std::vector<ScheduleChoice> all = {schedule};
  all.insert(all.end(), more_schedules.begin(), more_schedules.end());
  return all;
}

std::vector<AttentionProblem> RunSpec::AttentionProblems() const {
  std::vector<AttentionProblem> problems;
  for (const LayerSpec& layer : model.specs) {
    const auto* attention = std::get_if<AttentionSpec>(&layer);
    if (attention == nullptr) continue;
    const AttentionProblem problem{AttentionShapeOf(*attention, micro_batch(), tp_size), dtype,
                                   separate_documents, deterministic, trains};
    if (std::ranges::find(problems, problem) == problems.end()) problems.push_back(problem);
  }
  return problems;
}

std::vector<ExpertsProblem> RunSpec::ExpertsProblems() const {
  std::vector<ExpertsProblem> problems;
  for (size_t index = 0; index < model.specs.size(); ++index) {
    const auto* moe = std::get_if<MoeSpec>(&model.specs[index]);
    if (moe == nullptr) continue;
    ExpertsProblem problem =
        ExpertsProblemOf(*moe, {model, model.tunings[index], micro_batch()}, dtype, tp_size);
    problem.has_weight_grad &= trains;
    if (std::ranges::find(problems, problem) == problems.end()) problems.push_back(problem);
  }
  return problems;
}

absl::Status CheckBatchSize(const RunSpec& spec) {
  constexpr int64_t kMaxMicroBatchTokens = 1 << 22, kMaxStepTokens = 1 << 28;
  const int64_t tokens = int64_t{spec.micro_batch_size} * spec.seq;
  if (tokens > kMaxMicroBatchTokens) {
    return Invalid("--micro-batch-size %d x --seq-length %d passes the limit of %d tokens in a micro-batch",
                   spec.micro_batch_size, spec.seq, kMaxMicroBatchTokens);
  }
  if (spec.samples_per_pipeline() * spec.seq > kMaxStepTokens) {
    return Invalid("%d micro-batches of %d tokens pass the limit of %d tokens in a step", spec.micro_batches,
                   tokens, kMaxStepTokens);
  }
  EP_RETURN_IF_ERROR(CheckJobSize(spec, tokens));
  if (spec.slices > 1 && !CanSlice(spec, spec.slices)) {
    const bool divides = spec.seq % spec.slices == 0;
    return Invalid("--sequence-slices %d %s; choose from %s", spec.slices,
                   divides ? absl::StrFormat("makes jobs of %d tokens, and %s", spec.tokens(),
                                             CheckJobSize(spec, spec.tokens()).message())
                           : absl::StrFormat("does not divide --seq-length %d", spec.seq),
                   absl::StrJoin(PossibleSlices(spec), ", "));
  }
  return CheckSequence(spec.model, spec.seq);
}

std::vector<int> PossibleSlices(const RunSpec& spec) {
  std::vector<int> counts;
  for (int slices = 1; slices <= std::min(spec.seq, kMaxSlices); ++slices) {
    if (CanSlice(spec, slices)) counts.push_back(slices);
  }
  return counts;
}

}  // namespace eagerpipe
