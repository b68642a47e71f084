#include "launch/resolve.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "comm/link.h"
#include "kernels/device/status.h"
#include "launch/flag_parser.h"
#include "runtime/layer_split.h"
#include "scheduler/registry.h"

namespace eagerpipe {
namespace {

absl::Status NotBoth(bool first_given, const char* first, bool second_given, const char* second) {
  return first_given && second_given ? Invalid("give --%s or --%s, not both", first, second)
                                     : absl::OkStatus();
}

std::vector<std::string> SplitList(const std::string& list) {
  std::vector<std::string> items = absl::StrSplit(list, ',', absl::SkipWhitespace());
  for (std::string& item : items) absl::StripAsciiWhitespace(&item);
  return items;
}

}  // namespace

absl::StatusOr<ModelSource> ResolveModel(const Settings& settings) {
  if (settings.model) return FindModel(*settings.model);
  return Invalid("--model is needed: a Hugging Face folder, a config.json, or one of %s",
                 absl::StrJoin(PresetNames(), ", "));
}

absl::StatusOr<int> ResolveMicroBatches(const Settings& settings) {
  if (!settings.global_batch_size) return settings.micro_batches.value_or(16);
  const int samples = *settings.global_batch_size, count = samples / settings.micro_batch_size;
  if (samples % settings.micro_batch_size != 0) {
    return Invalid("--global-batch-size %d is not a multiple of --micro-batch-size %d", samples,
                   settings.micro_batch_size);
  }
  if (settings.micro_batches.value_or(count) != count) {
    return Invalid(
        "--global-batch-size %d makes %d micro-batches, but --micro-batches is %d; give one of them", samples,
        count, *settings.micro_batches);
  }
  return count;
}

absl::StatusOr<std::vector<Variant>> ResolveVariants(Command command, const Settings& settings) {
  if (command != kBench) {
    return std::vector<Variant>{{absl::AsciiStrToLower(settings.schedule.value_or(Variant().schedule)),
                                 settings.send_recv_overlap.value_or(true)}};
  }
  std::vector<Variant> variants;
  for (const std::string& schedule : settings.schedule ? SplitList(*settings.schedule) : ScheduleNames()) {
    for (const bool overlap : {false, true}) {
      if (settings.send_recv_overlap.value_or(overlap) == overlap)
        variants.push_back({absl::AsciiStrToLower(schedule), overlap});
    }
  }
  if (variants.empty()) return Invalid("--schedule names no schedule");
  return variants;
}

std::string LinkName(const Settings& settings, DeviceKind device) {
  return settings.link.value_or(device == DeviceKind::kCuda ? "nccl" : "mpi");
}

absl::StatusOr<RunSpec> ResolveRunSpec(Command command, const Settings& settings, const ModelConfig& model,
                                       int ranks, DeviceKind device, bool over_sockets) {
  const std::string precision = settings.precision.value_or(device == DeviceKind::kCuda ? "bf16" : "fp32");
  RunSpec spec{.model = model,
               .seq = settings.seq_length.value_or(std::min(2048, model.max_positions)),
               .micro_batch_size = settings.micro_batch_size,
               .ranks = ranks,
               .device = device,
               .dtype = precision == "fp32" ? DType::kF32 : DType::kBF16,
               .recompute = settings.recompute,
               .deterministic = settings.deterministic};
  EP_ASSIGN_OR_RETURN(spec.micro_batches, ResolveMicroBatches(settings));
  EP_ASSIGN_OR_RETURN(spec.variants, ResolveVariants(command, settings));
  if (settings.layer_split) {
    EP_ASSIGN_OR_RETURN(spec.layer_split, ParseLayerSplit(*settings.layer_split));
  }
  EP_RETURN_IF_ERROR(CheckBatchSize(spec));
  spec.link_buffers_messages =
      LinkName(settings, device) == "nccl" && over_sockets && spec.message_bytes() <= kMaxNcclBufferedBytes;
  return spec;
}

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

absl::StatusOr<LearningRate> ResolveLearningRate(const Settings& settings, int64_t steps) {
  EP_RETURN_IF_ERROR(NotBoth(settings.lr_warmup_iters.has_value(), "lr-warmup-iters",
                             settings.lr_warmup_fraction.has_value(), "lr-warmup-fraction"));
  LearningRate rate{.peak = settings.lr,
                    .minimum = settings.min_lr.value_or(settings.lr / 10),
                    .style = settings.lr_decay_style == "constant" ? DecayStyle::kConstant
                             : settings.lr_decay_style == "linear" ? DecayStyle::kLinear
                                                                   : DecayStyle::kCosine,
                    .decay_steps = settings.lr_decay_iters.value_or(steps)};
  rate.warmup_steps = settings.lr_warmup_iters.value_or(
      std::llround(settings.lr_warmup_fraction.value_or(0) * static_cast<double>(rate.decay_steps)));
  if (rate.minimum > rate.peak) return Invalid("--min-lr %g is above --lr %g", rate.minimum, rate.peak);
  return rate;
}

std::vector<MemoryRoom> WithMemoryLimit(const Settings& settings, int ranks, std::vector<MemoryRoom> rooms) {
  if (!settings.memory_limit_gib) return rooms;
  const auto bytes = static_cast<int64_t>(*settings.memory_limit_gib * (1 << 30));
  for (int rank = 0; rank < ranks; ++rank)
    rooms.insert(rooms.begin() + rank, {"--memory-limit-gib", {rank}, bytes});
  return rooms;
}

}  // namespace eagerpipe
