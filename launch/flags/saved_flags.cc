#include "launch/flags/saved_flags.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "launch/flags/flag_table.h"

namespace eagerpipe {
namespace {

bool IsRateFlag(const std::string& name) {
  return name == "lr" || name == "min-lr" || name.starts_with("lr-");
}

void SetSaved(const Flag& flag, const TextByName& saved, Settings& settings) {
  const auto value = saved.find(absl::StrCat("--", flag.name));
  if (value != saved.end()) flag.Set(settings, value->second).IgnoreError();
}

}  // namespace

TextByName RecordedFlags(const Settings& settings) {
  // Where a run's files are, and how it began, say nothing of how it trains.
  const std::set<std::string> left_out = {"load",    "save",     "export",     "export-adapter", "output-dir",
                                          "log-dir", "finetune", "reset-data", "tensorboard-dir"};
  TextByName values;
  for (const Flag* flag : FlagsOf(kTrain)) {
    const std::optional<FlagValue> value = flag->Get(settings);
    if (value && !left_out.contains(flag->name)) values[absl::StrCat("--", flag->name)] = ToString(*value);
  }
  return values;
}

Settings SettingsOf(const TextByName& saved) {
  Settings settings;
  for (const Flag* flag : FlagsOf(kTrain)) SetSaved(*flag, saved, settings);
  return settings;
}

void InheritFlags(const TextByName& saved, Settings& settings) {
  std::set<std::string> settled = settings.given;
  if (settings.lr_warmup_iters || settings.lr_warmup_fraction)
    settled.insert({"lr-warmup-iters", "lr-warmup-fraction"});
  if (settled.contains("lr-decay-style") && settings.lr_decay_style != "wsd")
    settled.insert("lr-wsd-decay-iters");
  // A new shape of decay ends with the run, not where the old one did.
  const Settings earlier = SettingsOf(saved);
  if ((settled.contains("lr-decay-style") && settings.lr_decay_style != earlier.lr_decay_style) ||
      (settings.lr_wsd_decay_iters && settings.lr_wsd_decay_iters != earlier.lr_wsd_decay_iters))
    settled.insert("lr-decay-iters");
  // The padding follows the tensor-parallel size, which may have changed.
  if (settings.padded_vocab_size && earlier.padded_vocab_size && !settled.contains("padded-vocab-size") &&
      settings.vocab_size == earlier.vocab_size)
    settings.padded_vocab_size = earlier.padded_vocab_size;
  for (const Flag* flag : FlagsOf(kTrain)) {
    const std::string name = flag->name;
    const bool is_kept = IsRateFlag(name) || name == "keep-checkpoints" || name == "moe-aux-loss-coeff" ||
                         name == "moe-router-bias-update-rate";
    if (is_kept && !settled.contains(name)) SetSaved(*flag, saved, settings);
  }
}

bool HaveSameRateFlags(const TextByName& saved, const Settings& settings) {
  const Settings earlier = SettingsOf(saved);
  return std::ranges::all_of(FlagsOf(kTrain), [&](const Flag* flag) {
    return !IsRateFlag(flag->name) || flag->Get(earlier) == flag->Get(settings);
  });
}

}  // namespace eagerpipe
