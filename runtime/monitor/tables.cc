#include "runtime/monitor/tables.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/monitor/line_files.h"

namespace eagerpipe::monitor {
namespace {

constexpr int kStepColumn = 2;

bool HasMicroBatches(Kind kind, const Config& config) {
  return kind == Kind::kActivation || kind == Kind::kActivationGrad || kind == Kind::kExchanged ||
         kind == Kind::kAttention || kind == Kind::kRouterLogits ||
         (kind == Kind::kUnreducedGrad && config.gradients_by_micro_batch);
}

// msprobe's columns, then ours.
std::string HeaderOf(Kind kind, const Config& config) {
  std::string header =
      HasMicroBatches(kind, config) ? "vpp_stage,name,step,micro_step" : "vpp_stage,name,step";
  for (const Statistic statistic : config.StatisticsOf(kind))
    absl::StrAppend(&header, ",", kind == Kind::kSignAgreement ? NamesOf(kind).file : NameOf(statistic));
  return absl::StrCat(header, ",shape,dtype,layer,stage,rank,replica",
                      kind == Kind::kExchanged ? ",operation" : "");
}

void AppendCell(std::string& row, Statistic statistic, const Reading& reading, const Config& config) {
  const double value = ValueOf(statistic, reading);
  if (std::isnan(value)) {
    row += ",nan";  // whatever its sign
  } else if (statistic == Statistic::kNans || config.decimals) {
    absl::StrAppendFormat(&row, ",%.*f", statistic == Statistic::kNans ? 0 : *config.decimals, value);
  } else {
    absl::StrAppendFormat(&row, ",%.9g", value);
  }
}

// Names come from the parameter table, so none holds a comma or starts a spreadsheet's formula.
void AppendRow(std::string& rows, int64_t step, const Reading& reading, const Config& config,
               const Labels& labels) {
  const Key& key = reading.key;
  const Subject& subject = labels.SubjectOf(key);
  const bool is_exchanged = key.kind == Kind::kExchanged;
  absl::StrAppend(&rows, labels.VirtualStageOf(key), ",", subject.name, ",", step);
  if (HasMicroBatches(key.kind, config))
    absl::StrAppend(&rows, ",", key.micro_batch == kNone ? "" : absl::StrCat(key.micro_batch));
  for (const Statistic statistic : config.StatisticsOf(key.kind))
    AppendCell(rows, statistic, reading, config);
  // Brackets, because spreadsheets read (64) as a negative number.
  absl::StrAppend(&rows, ",\"[",
                  is_exchanged ? absl::StrCat(static_cast<int64_t>(reading.summary.count))
                               : absl::StrJoin(subject.shape, ", "),
                  "]\",", reading.dtype == DType::kBF16 ? "bfloat16," : "float32,", labels.LayerOf(key), ",",
                  key.stage, ",", key.rank, ",", labels.DpRankOf(key),
                  is_exchanged ? "," + OperationOf(key) : "", "\n");
}

// The step number in field `index` of a row or of a file's name.
std::optional<int64_t> StepIn(const std::vector<absl::string_view>& fields, size_t index) {
  int64_t step = 0;
  return index < fields.size() && absl::SimpleAtoi(fields[index], &step) ? std::optional(step) : std::nullopt;
}

}  // namespace

absl::Status Tables::Rewind(const std::filesystem::path& folder, int64_t step) {
  EP_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  for (const std::string& name : names) {
    const std::vector<absl::string_view> fields = absl::StrSplit(name, absl::ByAnyChar("-."));
    if (fields.size() != 3 || fields[2] != "csv" || StepIn(fields, 1).value_or(0) <= step) continue;
    EP_RETURN_IF_ERROR(CutLines(folder / name, /*has_header=*/true, [&](const std::string& row) {
      return StepIn(absl::StrSplit(row, absl::MaxSplits(',', kStepColumn + 1)), kStepColumn).value_or(0) <=
             step;
    }));
  }
  return absl::OkStatus();
}

absl::Status Tables::Add(int64_t step, std::span<const Reading> readings, const Config& config) {
  std::array<std::string, kKinds> rows;
  for (const Reading& reading : readings)
    AppendRow(rows[static_cast<int>(reading.key.kind)], step, reading, config, labels_);
  for (int kind = 0; kind < kKinds; ++kind) {
    if (!rows[kind].empty()) EP_RETURN_IF_ERROR(Append(static_cast<Kind>(kind), step, rows[kind], config));
  }
  return absl::OkStatus();
}

absl::Status Tables::Append(Kind kind, int64_t step, const std::string& rows, const Config& config) {
  const std::string header = HeaderOf(kind, config);
  const int64_t last_step = RoundUp(step, config.steps_in_a_file);
  const auto path_from = [&](int64_t first_step) {
    return folder_ / absl::StrFormat("%s_%d-%d.csv", NamesOf(kind).file, first_step, last_step);
  };
  OpenTable& table = tables_[static_cast<int>(kind)];
  if (table.header != header || table.last_step != last_step) {
    table = {path_from(last_step - config.steps_in_a_file + 1), header, last_step};
    if (const std::string found = FirstLineOf(table.path); !found.empty() && found != header)
      table.path = path_from(step);
  }
  return WriteText(table.path, FirstLineOf(table.path).empty() ? header + "\n" + rows : rows);
}

}  // namespace eagerpipe::monitor
