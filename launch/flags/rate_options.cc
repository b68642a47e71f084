#include "launch/flags/rate_options.h"

#include <algorithm>
#include <cmath>

#include "launch/flags/flag_parser.h"
#include "launch/flags/saved_flags.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// `warmup_steps` replaces --lr-warmup-fraction, which a resumed run may have taken of another number of
// steps.
absl::StatusOr<LearningRate> RateOfFlags(const Settings& settings, int64_t last_step,
                                         std::optional<int64_t> warmup_steps = std::nullopt) {
  EP_RETURN_IF_ERROR(NotBoth(settings.lr_warmup_iters.has_value(), "lr-warmup-iters",
                             settings.lr_warmup_fraction.has_value(), "lr-warmup-fraction"));
  const bool is_wsd = settings.lr_decay_style == "wsd";
  if (settings.lr_wsd_decay_iters && !is_wsd)
    return Invalid("--lr-wsd-decay-iters needs --lr-decay-style wsd");
  const int64_t end = settings.lr_decay_iters.value_or(last_step);
  LearningRate rate{.peak = settings.lr,
                    .minimum = settings.min_lr.value_or(settings.lr / 10),
                    .style = settings.lr_decay_style == "constant" ? DecayStyle::kConstant
                             : settings.lr_decay_style == "cosine" ? DecayStyle::kCosine
                                                                   : DecayStyle::kLinear};
  if (rate.minimum > rate.peak) return Invalid("--min-lr %g is above --lr %g", rate.minimum, rate.peak);
  const int64_t of_fraction =
      std::llround(settings.lr_warmup_fraction.value_or(0) * static_cast<double>(end));
  rate.decay_start = rate.warmup_steps =
      settings.lr_warmup_iters.value_or(warmup_steps.value_or(of_fraction));
  rate.decay_end = rate.minimum == 0 ? end + 1 : end;  // a step at a rate of 0 would be wasted
  if (!is_wsd) return rate;
  if (settings.lr_wsd_decay_iters > std::max<int64_t>(end - rate.warmup_steps, 0)) {
    return Invalid("--lr-wsd-decay-iters %d does not fit between the warm-up's end at step %d and step %d",
                   *settings.lr_wsd_decay_iters, rate.warmup_steps, end);
  }
  rate.decay_start =
      std::max(rate.warmup_steps, end - settings.lr_wsd_decay_iters.value_or(CeilDiv(end, 10)));
  return rate;
}

// Checkpoints before version 3 hold flags, and no rate. Under --epochs their last step follows from the data;
// if that has been replaced, the run is taken to have ended.
absl::StatusOr<LearningRate> SavedRate(const Resume& resume, const Run& run) {
  const Manifest& manifest = resume.manifest();
  if (manifest.rate) return *manifest.rate;
  const Settings saved = SettingsOf(manifest.settings);
  const Progress& progress = manifest.progress;
  int64_t last_step = saved.mock_data ? kStepsOnMockData : progress.step;
  if (!saved.mock_data && !resume.resets_data() && progress.samples > 0) {
    const double samples = saved.epochs.value_or(1) * static_cast<double>(run.dataset().samples_per_epoch());
    last_step = std::llround(
        std::ceil(samples * static_cast<double>(progress.step) / static_cast<double>(progress.samples)));
  }
  return RateOfFlags(saved, saved.train_iters.value_or(last_step));
}

absl::StatusOr<LearningRate> ContinuedRate(const Settings& settings, const Resume& resume, const Run& run,
                                           int64_t last_step) {
  const TextByName& flags = resume.manifest().settings;
  EP_ASSIGN_OR_RETURN(const LearningRate saved, SavedRate(resume, run));
  const bool keeps_fraction =
      settings.lr_warmup_fraction && settings.lr_warmup_fraction == SettingsOf(flags).lr_warmup_fraction;
  const absl::StatusOr<LearningRate> rate =
      RateOfFlags(settings, last_step, keeps_fraction ? std::optional(saved.warmup_steps) : std::nullopt);
  if (!rate.ok())
    return Invalid("%s; flags of the rate that are left out come from the checkpoint",
                   rate.status().message());
  return HaveSameRateFlags(flags, settings) ? saved.ContinuedTo(*rate, resume.start().step) : *rate;
}

}  // namespace

absl::StatusOr<LearningRate> ResolveLearningRate(const Settings& settings, const Resume& resume,
                                                 const Run& run, int64_t last_step) {
  const int64_t start = resume.start().step;
  EP_ASSIGN_OR_RETURN(const LearningRate rate, start > 0 ? ContinuedRate(settings, resume, run, last_step)
                                                         : RateOfFlags(settings, last_step));
  if (start >= last_step || rate.peak == 0 || rate.At(last_step) > 0) return rate;
  return Invalid(
      "the rate decays to 0 before the run's last step, %d, and the steps after that would change nothing; "
      "raise --lr-decay-iters or --min-lr",
      last_step);
}

}  // namespace eagerpipe
