#include "runtime/monitor/alert_log.h"

#include <glog/logging.h>

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/monitor/line_files.h"

namespace eagerpipe::monitor {
namespace {

using Record = nlohmann::ordered_json;

constexpr const char *kAllAlertsFile = "anomalies.jsonl", *kFirstAlertsFile = "first_anomaly.json";
constexpr int kMostConsoleSteps = 5;  // for each rule
constexpr size_t kFollowers = 7;      // the bad tensors after the first that a record names

std::string Finding(Rule rule, const Alert& alert) {
  const Summary& summary = alert.reading.summary;
  const auto compared = [&](const char* with) {
    return absl::StrFormat("has %s %.4g, %s of %.4g", NameOf(alert.statistic),
                           ValueOf(alert.statistic, alert.reading), with, alert.reference);
  };
  switch (rule) {
    case Rule::kNotFinite:
      return summary.nans > 0 ? absl::StrFormat("is NaN in %.0f of %.0f places", summary.nans, summary.count)
                              : "holds an infinity";
    case Rule::kOverLimit:
      return compared("past the threshold");
    case Rule::kTurbulence:
      return compared("against its average");
  }
  std::abort();
}

std::string Sentence(int64_t step, Rule rule, const Alert& alert, const Labels& labels) {
  const Key& key = alert.reading.key;
  return absl::StrFormat(
      "step %d,%s stage %d, rank %d, layer %s: the %s %s%s %s", step,
      key.micro_batch == kNone ? "" : absl::StrFormat(" micro-batch %d,", key.micro_batch), key.stage,
      key.rank, labels.LayerOf(key), NamesOf(key.kind).words, labels.SubjectOf(key).name,
      key.kind == Kind::kExchanged ? " (" + OperationOf(key) + ")" : "", Finding(rule, alert));
}

Record RecordOf(int64_t step, Rule rule, const Alert& alert, const Labels& labels) {
  const Key& key = alert.reading.key;
  return {{"step", step},
          {"rule", kRuleNames[static_cast<int>(rule)]},
          {"micro_step", key.micro_batch == kNone ? Record() : Record(key.micro_batch)},
          {"stage", key.stage},
          {"layer", labels.LayerOf(key)},
          {"rank", key.rank},
          {"replica", labels.DpRankOf(key)},
          {"kind", NamesOf(key.kind).file},
          {"name", labels.SubjectOf(key).name},
          {"message", Sentence(step, rule, alert, labels)}};
}

absl::Status WriteFirstAlerts(const std::filesystem::path& folder) {
  Record firsts;
  std::ifstream all(folder / kAllAlertsFile);
  for (std::string line; std::getline(all, line);) {
    const Record record = Record::parse(line, nullptr, /*allow_exceptions=*/false);
    if (record.contains("rule") && record["rule"].is_string())
      firsts.emplace(record["rule"].get<std::string>(), Record(record));
  }
  if (!firsts.empty()) return WriteText(folder / kFirstAlertsFile, JsonText(firsts, 2), std::ios::trunc);
  std::error_code ignored;
  std::filesystem::remove(folder / kFirstAlertsFile, ignored);
  return absl::OkStatus();
}

}  // namespace

absl::Status AlertLog::Rewind(const std::filesystem::path& folder, int64_t step) {
  EP_RETURN_IF_ERROR(CutLines(folder / kAllAlertsFile, /*has_header=*/false, [&](const std::string& line) {
    const Record record = Record::parse(line, nullptr, /*allow_exceptions=*/false);
    return record.contains("step") && record["step"] <= step;
  }));
  return WriteFirstAlerts(folder);
}

absl::Status AlertLog::Add(int64_t step, const StepAlerts& alerts, bool to_files,
                           std::vector<std::string>& lines) {
  for (size_t index = 0; index < alerts.size(); ++index) {
    const std::vector<Alert>& found = alerts[index];
    if (found.empty()) continue;
    const auto rule = static_cast<Rule>(index);
    const std::string sentence = Sentence(step, rule, found[0], labels_);
    VLOG(1) << found.size() << " tensors break the rule " << kRuleNames[index] << ", first at " << sentence;
    Tally& tally = tallies_[index];
    if (++tally.steps == 1) tally.first = sentence;
    if (tally.steps <= kMostConsoleSteps)
      lines.push_back(absl::StrFormat("Monitor: first bad tensor of %d at %s", found.size(), sentence));
    if (tally.steps == kMostConsoleSteps && to_files)
      lines.push_back("Monitor: further alerts of this kind go only to " +
                      (folder_ / kAllAlertsFile).string());
    if (!to_files) continue;

    Record record = RecordOf(step, rule, found[0], labels_);
    record["bad_tensors"] = found.size();
    for (const Alert& next : std::span(found).subspan(1, std::min(kFollowers, found.size() - 1)))
      record["followed_by"].push_back(Sentence(step, rule, next, labels_));
    EP_RETURN_IF_ERROR(WriteText(folder_ / kAllAlertsFile, JsonText(record, -1)));
    if (!std::exchange(tally.is_on_file, true)) EP_RETURN_IF_ERROR(WriteFirstAlerts(folder_));
  }
  return absl::OkStatus();
}

std::vector<std::string> AlertLog::Recap() const {
  std::vector<std::string> lines;
  for (const Tally& tally : tallies_) {
    if (tally.steps > 1)
      lines.push_back(
          absl::StrFormat("Monitor: %d steps had alerts like the first, at %s", tally.steps, tally.first));
  }
  return lines;
}

}  // namespace eagerpipe::monitor
