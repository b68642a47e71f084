#include "launch/flags/data_options.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "absl/strings/numbers.h"
#include "launch/flags/data_vocabulary.h"
#include "launch/flags/flag_parser.h"
#include "runtime/base/files.h"
#include "runtime/base/shell_quote.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace eagerpipe {
namespace {

absl::StatusOr<std::optional<Split>> ParseDataSplit(const Settings& settings) {
  if (!settings.split) return std::optional<Split>();
  const std::vector<std::string> items = SplitList(*settings.split);
  std::array<double, 3> shares = {};
  bool is_valid = items.size() <= shares.size();
  for (size_t i = 0; is_valid && i < items.size(); ++i) {
    is_valid = absl::SimpleAtod(items[i], &shares[i]) && shares[i] >= 0;
  }
  const double total = shares[0] + shares[1] + shares[2];
  if (!is_valid || shares[0] == 0 || !std::isfinite(total)) {
    return Invalid(
        "--split '%s': expected the shares for training (above 0), validation and test, as in 949,50,1",
        *settings.split);
  }
  if (shares[1] > 0 && settings.valid_data_path) {
    return Invalid("--split '%s' and --valid-data-path both give validation data; leave one out",
                   *settings.split);
  }
  return std::optional(Split{shares[1] / total, shares[2] / total});
}

absl::StatusOr<DataOptions> DataOptionsOf(const Settings& settings, const std::optional<std::string>& paths,
                                          const RunSpec& spec) {
  const std::map<std::string, DataFormat> formats = {{"auto", DataFormat::kAuto},
                                                     {"text", DataFormat::kText},
                                                     {"megatron", DataFormat::kMegatron},
                                                     {"llmc", DataFormat::kLlmc},
                                                     {"nanogpt", DataFormat::kNanoGpt}};
  DataOptions options{.format = formats.at(settings.data_format),
                      .seq = spec.seq,
                      .vocabulary = spec.model.vocabulary,
                      .shuffle = settings.shuffle,
                      .seed = static_cast<uint64_t>(settings.seed),
                      .separate_documents = settings.reset_attention_mask};
  EP_ASSIGN_OR_RETURN(options.split, ParseDataSplit(settings));
  if (paths) {
    const bool is_one_name = PathExists(*paths) || PathExists(*paths + kIndexSuffix);  // it may hold a comma
    EP_ASSIGN_OR_RETURN(options.sources, FindSources(is_one_name ? std::vector{*paths} : SplitList(*paths)));
  }
  return options;
}

absl::StatusOr<Dataset> OpenForModel(const DataOptions& options, const ModelSource& model, const char* flag) {
  EP_ASSIGN_OR_RETURN(Dataset dataset, Dataset::Open(options));
  for (const TokenFile& file : dataset.files()) {
    if (model.folder && file.format() == DataFormat::kText) {
      return Invalid(
          "%s would be read as bytes, which are not this pretrained model's tokens. Tokenise it first, and "
          "pass --%s tokens:\n  %s --model %s --output tokens %s",
          file.path(), flag, TokenizeCommand(), ShellQuoted(model.hub_name.value_or(model.folder->string())),
          ShellQuoted(file.path()));
    }
    if (options.separate_documents.value_or(false) && file.format() != DataFormat::kMegatron) {
      return Invalid(
          "--reset-attention-mask needs to know where documents start, and %s has no Megatron index to say "
          "so. Leave the flag out, or make the data with %s",
          file.path(), TokenizeCommand());
    }
  }
  return dataset;
}

DataOptions ForValidation(DataOptions options, const Settings& settings, const RunSpec& spec) {
  options.for_validation = true;
  options.shuffle = false;
  options.seed = ~options.seed;  // random tokens that training never sees
  options.random_samples = spec.samples_per_step() * settings.eval_iters.value_or(1);
  return options;
}

}  // namespace

absl::StatusOr<std::vector<TokenFile>> OpenTokenFiles(Command command, const Settings& settings) {
  EP_RETURN_IF_ERROR(NotBoth(settings.data_path.has_value(), "data-path", settings.mock_data, "mock-data"));
  std::vector<TokenFile> files;
  for (const auto& paths :
       {settings.data_path, command == kTrain ? settings.valid_data_path : std::nullopt}) {
    EP_ASSIGN_OR_RETURN(const DataOptions options, DataOptionsOf(settings, paths, RunSpec()));
    for (const DataSource& source : options.sources) {
      for (const std::string& path : source.paths) {
        EP_ASSIGN_OR_RETURN(files.emplace_back(), TokenFile::Open(path, options.format));
      }
    }
  }
  return files;
}

absl::StatusOr<Dataset> OpenDataset(Command command, const Settings& settings, const ModelSource& model,
                                    const RunSpec& spec) {
  if (!settings.data_path && !settings.mock_data && command == kTrain) {
    return Invalid("there is nothing to train on: give --data-path, or --mock-data for random tokens");
  }
  EP_ASSIGN_OR_RETURN(DataOptions options, DataOptionsOf(settings, settings.data_path, spec));
  if (command == kEval) {
    options = ForValidation(options, settings, spec);
    options.whole_sources = true;
    if (options.split && options.split->validation == 0) options.split.reset();
  }
  return OpenForModel(options, model, "data-path");
}

absl::StatusOr<std::optional<Dataset>> OpenValidation(const Settings& settings, const ModelSource& model,
                                                      const RunSpec& spec) {
  EP_ASSIGN_OR_RETURN(DataOptions options, DataOptionsOf(settings, settings.data_path, spec));
  if (settings.valid_data_path) {
    EP_ASSIGN_OR_RETURN(options, DataOptionsOf(settings, settings.valid_data_path, spec));
    options.split.reset();
  } else if (!options.split || options.split->validation == 0) {
    return std::optional<Dataset>();
  }
  EP_ASSIGN_OR_RETURN(Dataset dataset,
                      OpenForModel(ForValidation(options, settings, spec), model, "valid-data-path"));
  return std::optional(std::move(dataset));
}

absl::StatusOr<int64_t> ResolveLastStep(const Settings& settings, const RunSpec& spec, const Dataset& dataset,
                                        const Progress& start) {
  EP_RETURN_IF_ERROR(
      NotBoth(settings.train_iters.has_value(), "train-iters", settings.epochs.has_value(), "epochs"));
  if (settings.train_iters) return *settings.train_iters;
  if (dataset.samples_per_epoch() == 0) {
    if (settings.epochs) return Invalid("--mock-data has no epochs; give --train-iters");
    return kStepsOnMockData;
  }
  const double samples = settings.epochs.value_or(1) * static_cast<double>(dataset.samples_per_epoch());
  const double left = std::max(samples - static_cast<double>(start.samples), 0.0);
  return start.step + static_cast<int64_t>(std::ceil(left / static_cast<double>(spec.samples_per_step())));
}

}  // namespace eagerpipe
