#include "launch/console/plan_answer.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "models/layers/work.h"
#include "runtime/base/text.h"
#include "runtime/profile/diagnosis.h"

namespace eagerpipe {
namespace {

std::optional<double> MfuOf(const PlanAnswer& answer) {
  const RunSpec& spec = answer.run.spec;
  if (spec.device == DeviceKind::kCpu) return std::nullopt;
  return answer.run.tokens_per_s_per_rank() * TrainingFlopsPerToken(spec.model, spec.seq) /
         answer.machine.device.PeakFlops(spec.dtype);
}

double SecondsOf(const PlanAnswer& answer) {
  return static_cast<double>(*answer.steps) * answer.run.step_ms / 1e3;
}

std::string LengthText(const PlanAnswer& answer) {
  if (!answer.steps) return FormatDuration(1e9 / answer.run.tokens_per_s) + " for each billion tokens";
  const auto steps = static_cast<double>(*answer.steps);
  return absl::StrFormat("%s for %s step%s and %s tokens, without evaluations and saves",
                         FormatDuration(SecondsOf(answer)), WithCommas(steps), steps == 1 ? "" : "s",
                         WithCommas(steps * static_cast<double>(answer.run.spec.tokens_per_step())));
}

}  // namespace

const char* PerDevice(const RunSpec& spec) { return spec.device == DeviceKind::kCpu ? "a rank" : "a GPU"; }

std::string AnswerText(const PlanAnswer& answer) {
  const RankedGrid& run = answer.run;
  const std::optional<double> mfu = MfuOf(answer);
  return absl::StrCat(
      answer.command, "\n\n",
      absl::StrFormat("Speed     %s tokens/s %s%s; %s tokens/s in all, %s a step\n",
                      WithCommas(run.tokens_per_s_per_rank()), PerDevice(run.spec),
                      mfu ? absl::StrFormat(", MFU %.1f%%", 100 * *mfu) : "", WithCommas(run.tokens_per_s),
                      FormatMilliseconds(run.step_ms)),
      absl::StrFormat("Memory    %s on the fullest rank%s\n", FormatBytes(run.memory_bytes),
                      run.room_bytes ? ", which has room for " + FormatBytes(*run.room_bytes) : ""),
      "Length    ", LengthText(answer), "\n");
}

nlohmann::ordered_json AnswerJson(const PlanAnswer& answer) {
  nlohmann::ordered_json json = {{"command", answer.command},
                                 {"step_ms", answer.run.step_ms},
                                 {"tokens_per_s", answer.run.tokens_per_s},
                                 {"tokens_per_s_per_gpu", answer.run.tokens_per_s_per_rank()},
                                 {"memory_bytes", answer.run.memory_bytes}};
  if (const std::optional<double> mfu = MfuOf(answer)) json["mfu"] = *mfu;
  if (answer.steps) json.update({{"steps", *answer.steps}, {"seconds", SecondsOf(answer)}});
  return json;
}

}  // namespace eagerpipe
