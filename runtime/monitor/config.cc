#include "runtime/monitor/config.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "runtime/base/json_file.h"
#include "runtime/monitor/section.h"

namespace eagerpipe::monitor {
namespace {

// Empty unless it is a string.
std::string WordIn(const nlohmann::json& value) { return value.is_string() ? PlainWord(value) : ""; }

std::vector<std::string> NamesIn(Section& section, const char* key) {
  std::vector<std::string> names;
  const nlohmann::json value = section.Value(key), items = value.is_object() ? value : section.List(key);
  for (const auto& [name, item] : items.items()) {
    if (value.is_object() || item.is_string()) {
      names.push_back(value.is_object() ? name : item.get<std::string>());
    } else {
      section.Refuse(key, "it must be a list of names, or an object of them");
    }
  }
  return names;
}

class ConfigParser {
 public:
  explicit ConfigParser(const nlohmann::json& object) : file_(Open(object, "")) {}

  absl::StatusOr<Config> Parse(int ranks) {
    ReadKinds();
    ReadExchanges();
    ReadTargets();
    ReadFeatures();
    ReadRanks(ranks);
    ReadSteps();
    ReadStatistics();
    ReadFormat();
    ReadAlerts();
    config_.applies_as_edit = file_.Switch("dynamic_on", true);
    file_.Unsupported("stack_info", "there is no Python stack, and each row names its stage and layer");
    file_.Unsupported("append_output", "a resumed run continues its own files");
    file_.Unsupported("squash_name", "names have no wrappers to strip");
    file_.Unsupported("monitors", "it is of msprobe's second format; this file takes the keys of the first");
    file_.Close();
    if (!status_.ok()) return status_;
    return config_;
  }

 private:
  Section Open(const nlohmann::json& object, std::string where) {
    return {object, std::move(where), status_};
  }

  void ReadKinds() {
    config_.all_activations = file_.Switch("all_xy");
    const bool activations = file_.Switch("xy_distribution", config_.all_activations);
    const bool forward_only = file_.Switch("forward_only"), backward_only = file_.Switch("backward_only");
    if (forward_only && backward_only) file_.Refuse("forward_only", "so is backward_only; choose one");
    config_.Set({Kind::kActivation}, activations && !backward_only);
    config_.Set({Kind::kActivationGrad}, activations && !forward_only);
    config_.gradients_by_micro_batch = file_.Switch("monitor_mbs_grad");
    config_.Set({Kind::kUnreducedGrad, Kind::kReducedGrad},
                file_.Switch("wg_distribution", config_.gradients_by_micro_batch));
    config_.Set({Kind::kWeightBefore, Kind::kWeightAfter}, file_.Switch("param_distribution"));
    config_.Set({Kind::kMomentum, Kind::kVariance}, file_.Switch("mv_distribution"));
    config_.Set({Kind::kUpdate, Kind::kRatio}, file_.Switch("ur_distribution"));
    config_.Set({Kind::kSignAgreement}, file_.Switch("mg_direction"));
  }

  void ReadExchanges() {
    const nlohmann::json value = file_.Value("cc_distribution");
    Section section = Open(value.is_boolean() ? nlohmann::json{{"enable", value}} : value, "cc_distribution");
    config_.Set({Kind::kExchanged}, section.Switch("enable"));
    config_.collective_inputs = section.Switch("cc_pre_hook");
    section.Unsupported("cc_codeline", "transfers have no Python call sites");
    section.Unsupported("cc_log_only", "--v 2 logs every transfer");
    section.Close();
  }

  void ReadTargets() {
    if (const nlohmann::json targets = file_.Value("targets"); targets.is_object()) {
      for (const auto& [name, sides] : targets.items()) ReadTarget(name, sides);
      return;
    }
    for (const std::string& name : NamesIn(file_, "targets")) config_.targets.push_back({name});
  }

  // msprobe gives each side the type of its tensor. Here, a side is one tensor.
  void ReadTarget(const std::string& name, const nlohmann::json& sides) {
    Section section = Open(sides, "the target " + name);
    const bool takes_the_rest =
        std::ranges::all_of(sides, [](const nlohmann::json& side) { return side == false; });
    const auto is_wanted = [&](const char* side) {
      return section.Value(side).is_string() || section.Switch(side, takes_the_rest);
    };
    config_.targets.push_back(
        {name, is_wanted("input"), is_wanted("output"), is_wanted("input_grad"), is_wanted("output_grad")});
    section.Close();
  }

  void ReadFeatures() {
    const nlohmann::json hooks = file_.Value("l2_targets");
    const bool is_on = file_.Switch("recording_l2_features", !hooks.empty());
    Section section = Open(hooks.empty() ? nlohmann::json() : hooks, "l2_targets");
    for (const Kind kind : kFeatureKinds) {
      const char* hook = NamesOf(kind).file;
      std::vector<std::string> names = NamesIn(section, hook);
      if (!is_on || (!hooks.empty() && section.Value(hook).is_null())) continue;
      config_.Set({kind}, true);
      config_.feature_targets[kind] = std::move(names);
    }
    section.Close();
    file_.Value("sa_order");  // the layout of msprobe's queries and keys; ours is known
  }

  void ReadRanks(int ranks) {
    for (const nlohmann::json& rank : file_.List("module_ranks")) {
      if (!rank.is_number_integer() || rank < 0 || rank >= ranks)
        return file_.Refuse("module_ranks",
                            absl::StrCat("this run's ranks are the numbers 0 to ", ranks - 1));
      config_.ranks.push_back(rank);
    }
  }

  void ReadSteps() {
    config_.steps = {.first = std::max(1, file_.Whole("start_step", 0).value_or(1)),
                     .interval = file_.Whole("step_interval", 1).value_or(1),
                     .count = file_.Whole("collect_times", 0).value_or(Steps::kEndless)};
  }

  void ReadStatistics() {
    std::vector<Statistic> statistics;
    for (const nlohmann::json& op : file_.List("ops")) {
      const std::string word = WordIn(op);
      if (word == "shape" || word == "dtype") continue;  // every row has these
      const auto found = std::ranges::find(kOpNames, word);
      if (found == kOpNames.end())
        return file_.Refuse("ops", op.dump() + " is not one of " + absl::StrJoin(kOpNames, ", "));
      const auto statistic = static_cast<Statistic>(found - kOpNames.begin());
      if (std::ranges::count(statistics, statistic) == 0) statistics.push_back(statistic);
    }
    if (!statistics.empty()) config_.statistics = statistics;
  }

  void ReadFormat() {
    const nlohmann::json formats = file_.List("format");
    config_.csv = config_.tensorboard = formats.empty();
    for (const nlohmann::json& format : formats) {
      const std::string word = WordIn(format);
      if (word != "csv" && word != "tensorboard")
        file_.Refuse("format", "choose csv or tensorboard, or remove that key for both");
      (word == "csv" ? config_.csv : config_.tensorboard) = true;
    }
    config_.zero_below = static_cast<float>(file_.Magnitude("eps").value_or(config_.zero_below));
    config_.decimals = file_.Whole("ndigits", 0, 20);
    config_.steps_in_a_file = file_.Whole("step_count_per_record", 1).value_or(config_.steps_in_a_file);
    config_.lists_names = file_.Switch("print_struct");
  }

  void ReadAlerts() {
    Section alert = Open(file_.Value("alert"), "alert");
    config_.alerts.dump = alert.Switch("dump", true);
    for (const nlohmann::json& rule : alert.List("rules")) ReadRule(rule);
    alert.Close();
  }

  void ReadRule(const nlohmann::json& object) {
    Section rule = Open(object, "a rule of alert"), args = Open(rule.Value("args"), "a rule's args");
    const std::string name = WordIn(rule.Value("rule_name"));
    const std::optional<double> threshold = args.Magnitude("threshold");
    if (name == "anomalynan") {
      config_.alerts.limit = threshold;
    } else if (name == "anomalyturbulence") {
      if (!threshold) args.Refuse("threshold", "AnomalyTurbulence needs one, such as 0.5 for a rise by half");
      config_.alerts.turbulence = threshold;
    } else {
      rule.Refuse("rule_name", "the rules are AnomalyNan and AnomalyTurbulence");
    }
    rule.Close();
    args.Close();
  }

  absl::Status status_;
  Section file_;
  Config config_;
};

}  // namespace

absl::StatusOr<Config> ParseConfig(const std::string& text, int ranks) {
  EP_ASSIGN_OR_RETURN(const nlohmann::json object, ParseJsonObject(text));
  return ConfigParser(object).Parse(ranks);
}

}  // namespace eagerpipe::monitor
