#include "runtime/monitor/selection.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "models/params/names.h"
#include "runtime/base/status.h"

namespace eagerpipe::monitor {
namespace {

absl::Status NamesNothing(const std::string& target, const Catalogue& catalogue) {
  std::vector<std::string> names;
  for (const Module& module : catalogue.modules())
    names.insert(names.end(), module.names.begin(), module.names.end());
  return Invalid(
      "the target '%s' names nothing in this model; the nearest are %s, and print_struct lists all", target,
      NearestNames(target, std::move(names)));
}

absl::Status NamesNoFeature(Kind kind, const std::string& target, const Catalogue& catalogue) {
  std::vector<std::string> names;
  for (const Module& module : catalogue.modules()) {
    if (std::ranges::count(module.features, kind, &Feature::kind) > 0)
      names.insert(names.end(), module.names.begin(), module.names.end());
  }
  const char* what = kind == Kind::kLinear      ? "matrix"
                     : kind == Kind::kAttention ? "attention layer"
                                                : "router";
  return Invalid("in l2_targets: %s's '%s' names no %s; %s", NamesOf(kind).file, target, what,
                 names.empty()
                     ? "this model has none, so remove that key"
                     : "the nearest are " + NearestNames(target, names) + ", and print_struct lists all");
}

}  // namespace

Selection::Selection(Config config, const Catalogue& catalogue) : config_(std::move(config)) {
  chosen_.fill(std::vector<bool>(catalogue.subjects().size()));
  for (int subject = 0; subject < std::ssize(catalogue.subjects()); ++subject)
    Choose(Kind::kExchanged, subject);
  for (const Module& module : catalogue.modules()) {
    if (config_.targets.empty()) ChooseParameters(module, catalogue);
    if (config_.all_activations || (config_.targets.empty() && !module.is_inside_a_layer))
      ChooseActivations(module, Target(), catalogue);
  }
}

absl::StatusOr<Selection> Selection::Create(Config config, const Catalogue& catalogue) {
  Selection selection(std::move(config), catalogue);
  for (const Target& target : selection.config_.targets) {
    if (!selection.ChooseTarget(target, catalogue)) return NamesNothing(target.name, catalogue);
  }
  for (const auto& [kind, names] : selection.config_.feature_targets) {
    if (names.empty()) selection.ChooseFeatures(kind, "*", catalogue);
    for (const std::string& name : names) {
      if (!selection.ChooseFeatures(kind, name, catalogue)) return NamesNoFeature(kind, name, catalogue);
    }
  }
  if (selection.config_.kinds.any() && selection.DescribeKinds().empty()) {
    return Invalid(
        "the targets have no tensor of the kinds that are switched on; xy_distribution needs a module, the "
        "router hooks a mixture of experts, and the others a parameter that trains");
  }
  return selection;
}

Selection Selection::ForTracing(const Catalogue& catalogue) {
  Config config;
  config.Set({Kind::kWeightBefore, Kind::kActivation, Kind::kActivationGrad, Kind::kReducedGrad}, true);
  return {config, catalogue};
}

// A name takes the layers and parameters under it. What lies inside a layer is larger, and must be named.
bool Selection::ChooseTarget(const Target& target, const Catalogue& catalogue) {
  const NamePattern pattern(target.name);
  bool found = false;
  for (const Module& module : catalogue.modules()) {
    for (const int subject : {module.input, module.output}) {
      if (subject == kNone || !pattern.Names({catalogue.subjects()[subject].name})) continue;
      ChooseActivation(subject, subject == module.input ? target.input : target.output,
                       subject == module.input ? target.input_grad : target.output_grad, catalogue);
      found = true;
    }
    if (module.is_inside_a_layer ? pattern.Names(module.names) : pattern.Covers(module.names)) {
      ChooseActivations(module, target, catalogue);
      ChooseParameters(module, catalogue);
      found = true;
    }
  }
  return found;
}

void Selection::ChooseActivations(const Module& module, const Target& sides, const Catalogue& catalogue) {
  ChooseActivation(module.input, sides.input, sides.input_grad, catalogue);
  ChooseActivation(module.output, sides.output, sides.output_grad, catalogue);
}

void Selection::ChooseActivation(int subject, bool value, bool gradient, const Catalogue& catalogue) {
  if (subject == kNone) return;
  if (value && catalogue.subjects()[subject].has_value) Choose(Kind::kActivation, subject);
  if (gradient && catalogue.subjects()[subject].has_gradient) Choose(Kind::kActivationGrad, subject);
}

bool Selection::ChooseFeatures(Kind kind, const std::string& name, const Catalogue& catalogue) {
  const NamePattern pattern(name);
  bool found = false;
  for (const Module& module : catalogue.modules()) {
    for (const Feature& feature : module.features) {
      if (feature.kind != kind ||
          !(pattern.Covers(module.names) || pattern.Names({catalogue.subjects()[feature.subject].name})))
        continue;
      Choose(kind, feature.subject);
      found = true;
    }
  }
  return found;
}

void Selection::ChooseParameters(const Module& module, const Catalogue& catalogue) {
  if (module.parameters.empty()) return;
  for (const Kind kind : {Kind::kWeightBefore, Kind::kWeightAfter}) Choose(kind, module.parameters.back());
  if (!catalogue.subjects()[module.parameters.back()].has_gradient) return;
  // The head's use of a tied weight has a gradient of its own, until that is added to the embedding's.
  Choose(Kind::kUnreducedGrad, module.parameters.front());
  for (const Kind kind : {Kind::kUnreducedGrad, Kind::kReducedGrad, Kind::kSignAgreement, Kind::kMomentum,
                          Kind::kVariance, Kind::kUpdate, Kind::kRatio})
    Choose(kind, module.parameters.back());
}

void Selection::Choose(Kind kind, int subject) {
  chosen_[static_cast<int>(kind)][subject] = config_.Has(kind);
}

bool Selection::HasAnyOf(const Members& holders) const {
  return config_.ranks.empty() || std::ranges::any_of(config_.ranks, [&](int rank) {
           return holders.RankAt(std::clamp(holders.IndexOf(rank), 0, holders.count - 1)) == rank;
         });
}

std::string Selection::DescribeKinds() const {
  std::vector<std::string> kinds;
  for (int index = 0; index < kKinds; ++index) {
    const auto kind = static_cast<Kind>(index);
    if (const int64_t count = std::count(chosen_[index].begin(), chosen_[index].end(), true); count > 0)
      kinds.push_back(NamesOf(kind).file + (kind == Kind::kExchanged ? "" : absl::StrFormat(" (%d)", count)));
  }
  return absl::StrJoin(kinds, ", ");
}

std::string Selection::Describe() const {
  const Steps& steps = config_.steps;
  if (config_.kinds.none()) return "nothing, since no key such as wg_distribution or xy_distribution is true";
  if (steps.count == 0) return "nothing, since collect_times is 0";
  return absl::StrCat(
      DescribeKinds(), config_.ranks.empty() ? "" : " of ranks ", absl::StrJoin(config_.ranks, ", "),
      steps.interval == 1 ? " at every step" : absl::StrFormat(" every %d steps", steps.interval), " from ",
      steps.first, steps.count < Steps::kEndless ? absl::StrCat(" to ", steps.last()) : "");
}

}  // namespace eagerpipe::monitor
