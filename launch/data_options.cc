#include "launch/data_options.h"

#include <cmath>

#include "kernels/device/status.h"
#include "launch/flag_parser.h"

namespace eagerpipe {

absl::StatusOr<Dataset> OpenDataset(Command command, const Settings& settings, const ModelSource& model,
                                    const RunSpec& spec) {
  EP_RETURN_IF_ERROR(NotBoth(settings.data_path.has_value(), "data-path", settings.mock_data, "mock-data"));
  DataOptions options{.format = settings.data_format == "text"       ? DataFormat::kText
                                : settings.data_format == "megatron" ? DataFormat::kMegatron
                                                                     : DataFormat::kAuto,
                      .seq = spec.seq,
                      .vocabulary = spec.model.vocabulary,
                      .shuffle = settings.shuffle,
                      .seed = static_cast<uint64_t>(settings.seed)};
  if (settings.data_path) {
    std::error_code ignored;  // a file's own name may have a comma in it
    options.paths = std::filesystem::exists(*settings.data_path, ignored) ? std::vector{*settings.data_path}
                                                                          : SplitList(*settings.data_path);
  }
  if (options.paths.empty() && !settings.mock_data && command == kTrain) {
    return Invalid("there is nothing to train on: give --data-path, or --mock-data for random tokens");
  }
  EP_ASSIGN_OR_RETURN(Dataset dataset, Dataset::Open(options));
  for (const TokenFile& file : dataset.files()) {
    if (!model.folder || file.format() != DataFormat::kText) continue;
    return Invalid(
        "%s would be read as bytes, which are not this pretrained model's tokens. Tokenise it first, and "
        "pass "
        "--data-path tokens:\n  launch/tokenize --model %s --output tokens %s",
        file.path(), ShellQuoted(model.folder->string()), ShellQuoted(file.path()));
  }
  return dataset;
}

absl::StatusOr<int64_t> ResolveSteps(const Settings& settings, const RunSpec& spec, const Dataset& dataset) {
  EP_RETURN_IF_ERROR(
      NotBoth(settings.train_iters.has_value(), "train-iters", settings.epochs.has_value(), "epochs"));
  if (settings.train_iters) return *settings.train_iters;
  if (dataset.samples_per_epoch() == 0) {
    if (settings.epochs) return Invalid("--mock-data has no epochs; give --train-iters");
    return 100;
  }
  const double samples = settings.epochs.value_or(1) * static_cast<double>(dataset.samples_per_epoch());
  return static_cast<int64_t>(std::ceil(samples / static_cast<double>(spec.samples_per_step())));
}

}  // namespace eagerpipe
