#pragma once

#include <array>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/group.h"
#include "runtime/monitor/catalogue.h"
#include "runtime/monitor/config.h"

namespace eagerpipe::monitor {

// A config, with its targets looked up in a model.
class Selection {
 public:
  // Refuses a target that names nothing, and targets that leave nothing to watch.
  static absl::StatusOr<Selection> Create(Config config, const Catalogue& catalogue);

  // What it takes to trace a NaN to its layer.
  static Selection ForTracing(const Catalogue& catalogue);

  const Config& config() const { return config_; }

  // A tensor is watched whole if any of its `holders` is among the config's ranks.
  bool Has(Kind kind, int subject) const { return chosen_[static_cast<int>(kind)][subject]; }
  bool HasAnyOf(const Members& holders) const;

  // As in "actv (12), grad_reduced (39) at every step from 1".
  std::string Describe() const;

 private:
  Selection(Config config, const Catalogue& catalogue);

  bool ChooseTarget(const Target& target, const Catalogue& catalogue);
  void ChooseActivations(const Module& module, const Target& sides, const Catalogue& catalogue);
  void ChooseActivation(int subject, bool value, bool gradient, const Catalogue& catalogue);
  void ChooseParameters(const Module& module, const Catalogue& catalogue);
  bool ChooseFeatures(Kind kind, const std::string& name, const Catalogue& catalogue);
  void Choose(Kind kind, int subject);
  std::string DescribeKinds() const;

  Config config_;
  std::array<std::vector<bool>, kKinds> chosen_;  // by subject
};

}  // namespace eagerpipe::monitor
