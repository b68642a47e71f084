#include "runtime/planner/device_model.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "models/layers/work.h"

namespace eagerpipe {
namespace {

// A more specific driver name comes before one that it contains.
constexpr std::array kGpus = {
    DeviceModel{"gb200", "GB200", 2500, 80, 8000, 900, 184, 100},
    DeviceModel{"b200", "B200", 2250, 75, 7700, 900, 178, 100},
    DeviceModel{"h100-pcie", "H100 PCIe", 756, 51, 2000, 50, 79, 90},
    DeviceModel{"h100-nvl", "H100 NVL", 835, 60, 3900, 300, 93, 90},
    DeviceModel{"h100", "H100", 989, 67, 3350, 450, 79, 90},
    DeviceModel{"h200", "H200", 989, 67, 4800, 450, 140, 90},
    DeviceModel{"a100-40", "A100-SXM4-40GB", 312, 19.5, 1555, 300, 39, 80},
    DeviceModel{"a100-80", "A100", 312, 19.5, 2039, 300, 79, 80},
    DeviceModel{"l40s", "L40S", 362, 91.6, 864, 25, 44, 89},
    DeviceModel{"rtx5090", "RTX 5090", 209.5, 104.8, 1792, 50, 31.3, 120},
    DeviceModel{"rtx4090", "RTX 4090", 165, 82.6, 1008, 25, 23.5, 89},
    DeviceModel{"rtx3090", "RTX 3090", 71, 35.6, 936, 25, 23.5, 86},
};

constexpr DeviceModel kCpuCore = {"cpu", "cpu", 0.1, 0.1, 10, 5, 0};

// Shares of the data sheet that sustained work reaches on an H100.
constexpr double kMatmulEfficiency = 0.7, kBandwidthEfficiency = 0.8;
// Not measured: an expert's rows seldom fill its last tile.
constexpr double kGroupedEfficiency = 0.6;
constexpr double kFp8Speedup = 1.6, kLaunchMilliseconds = 0.05, kCollectiveLaunchMilliseconds = 0.02;

// Of the peak, with the backward pass counted as twice the forward. Each pass costs as if its sequence were
// longer by a fixed number of tokens. The numbers fit cuDNN on an H100 with heads of 128: 53% forward and 28%
// backward at 2,048 tokens, and 49% over both at 8,192. Heads of 64 reach 79% of that. A window
// counts as a shorter sequence. So does a slice, in the backward pass: each key meets as many queries as
// it does, on average, in a whole sequence of twice that length. That is not measured.
struct AttentionEfficiency {
  AttentionEfficiency(const AttentionShape& shape, DeviceKind device) {
    if (device == DeviceKind::kCpu || shape.seq == 0) return;
    constexpr double kLongestMeasured = 8192, kExtraForward = 177, kExtraBackward = 2180;
    const double seq = std::min(EquivalentSequence(shape), kLongestMeasured);
    const double ceiling = 0.58 * std::cbrt(std::min(shape.head_dim / 128.0, 1.0));
    forward = ceiling * seq / (seq + kExtraForward);
    const double backward_seq = std::min(seq, 2.0 * shape.seq);
    backward = ceiling * backward_seq / (backward_seq + kExtraBackward);
  }

  double forward = 0.25, backward = 0.25;
};

double MemoryMilliseconds(double bytes, const DeviceModel& device) {
  return bytes / (device.memory_gb_per_s * 1e6 * kBandwidthEfficiency);
}

template <typename Predicate>
const DeviceModel* FindGpuIf(Predicate predicate) {
  const auto* found = std::ranges::find_if(kGpus, predicate);
  return found == kGpus.end() ? nullptr : found;
}

}  // namespace

bool HasFastAttention(const RunSpec& spec, const DeviceModel& device) {
  if (spec.device == DeviceKind::kCpu || spec.dtype == DType::kF32) return true;  // and is priced as it is
  const int widest = device.compute_capability == 90 ? 256 : 128;
  return std::ranges::all_of(spec.AttentionProblems(), [&](const AttentionProblem& problem) {
    return problem.shape.head_dim <= widest && problem.shape.head_dim % 8 == 0;
  });
}

std::vector<std::string> GpuNames() {
  std::vector<std::string> names(kGpus.size());
  std::ranges::transform(kGpus, names.begin(), &DeviceModel::name);
  return names;
}

const DeviceModel* FindGpuModel(const std::string& name) {
  return FindGpuIf([&](const DeviceModel& gpu) { return name == gpu.name; });
}

const DeviceModel* RecogniseGpu(const DeviceInfo& info) {
  return FindGpuIf([&](const DeviceModel& gpu) { return absl::StrContains(info.name, gpu.driver_name); });
}

const DeviceModel& ClosestModel(const DeviceInfo& info) {
  if (info.kind == DeviceKind::kCpu) return kCpuCore;
  const DeviceModel* known = RecogniseGpu(info);
  return known != nullptr ? *known : *FindGpuModel("h100");
}

LinkSpeeds SpeedsOf(const Grid& grid, const DeviceModel& device, int gpus_per_host, double network_gb_per_s) {
  const auto across = [&](int neighbours) {
    const bool stays_inside = grid.size() <= gpus_per_host || gpus_per_host % neighbours == 0;
    return stays_inside ? device.link_gb_per_s : network_gb_per_s;
  };
  return {across(grid.size()), across(grid.tp_size), across(grid.tp_size * grid.dp_size)};
}

std::string DescribeAssumptions(const RunSpec& spec, const DeviceModel& device, const LinkSpeeds& speeds) {
  const AttentionEfficiency attention(
      std::ranges::max(spec.AttentionProblems(), {},
                       [](const auto& problem) { return EquivalentSequence(problem.shape); })
          .shape,
      spec.device);
  std::string text = absl::StrFormat(
      "Matmuls reach %g%% of %g TFLOP/s%s, attention %.0f%% forward and %.0f%% backward, and other kernels "
      "%g%% of %g GB/s. All ranks are "
      "equally fast, and data is never late.",
      100 * kMatmulEfficiency, device.PeakFlops(spec.dtype) / 1e12,
      spec.fp8 ? absl::StrFormat(" (%g times that in FP8)", kFp8Speedup) : "", 100 * attention.forward,
      100 * attention.backward, 100 * kBandwidthEfficiency, device.memory_gb_per_s);
  if (HasExperts(spec.model)) {
    absl::StrAppendFormat(&text,
                          " Experts' matmuls reach %g%%, or the speed of reading their weights, and then add "
                          "to FP32 gradients.",
                          100 * kGroupedEfficiency);
  }
  if (spec.pp_size > 1)
    absl::StrAppendFormat(&text, " A message takes %g ms, plus its bytes at %g GB/s.", kLaunchMilliseconds,
                          speeds.pipeline);
  if (spec.tp_size > 1) {
    absl::StrAppendFormat(&text,
                          " A tensor-parallel group is a ring at %g%% of %g GB/s, with %g ms more for each "
                          "collective, and nothing hides it.",
                          100 * kBandwidthEfficiency, speeds.tensor, kCollectiveLaunchMilliseconds);
  }
  if (spec.dp_size > 1)
    absl::StrAppendFormat(&text, " A data-parallel group is a ring at %g%% of %g GB/s.",
                          100 * kBandwidthEfficiency, speeds.data);
  return spec.grid().size() == 1 ? text : text + " No traffic slows other traffic or compute.";
}

MachineCosts PredictCosts(const RunSpec& spec, const DeviceModel& device, const LinkSpeeds& speeds,
                          int sharers) {
  constexpr double kUpdateBytes = 4 + 16 + 14;  // a parameter: the norm reads; AdamW reads and writes
  // In a ring, each member receives all parts but its own.
  const auto ms_per_byte = [](int members, double gb_per_s) {
    return (1 - 1.0 / members) / (gb_per_s * 1e6 * kBandwidthEfficiency);
  };
  const double launch = spec.tp_size == 1 ? 0 : kCollectiveLaunchMilliseconds;
  const double collective = launch + static_cast<double>(spec.message_bytes() * spec.tp_size) *
                                         ms_per_byte(spec.tp_size, speeds.tensor);
  const double share = static_cast<double>(sharers) / spec.tp_size;
  const auto activation_bytes = static_cast<double>(SizeOf(spec.dtype));
  const auto milliseconds = [&](const Work& work, double attention_efficiency) {
    const double flops = work.matmul_flops / (kMatmulEfficiency * (spec.fp8 ? kFp8Speedup : 1)) +
                         work.attention_flops / attention_efficiency;
    const double moved = work.moved_elements + work.permuted_elements * spec.tp_size;
    return work.collectives * collective + work.small_collectives * launch +
           share * (1e3 * flops / device.PeakFlops(spec.dtype) +
                    MemoryMilliseconds(moved * activation_bytes, device));
  };
  const auto grouped = [&](const Work& work) {
    return share * 1e3 * work.grouped_flops / (kGroupedEfficiency * device.PeakFlops(spec.dtype));
  };
  // Reading the experts' weights overlaps the arithmetic.
  const auto with_weights = [&](const Work& work) {
    return std::max(grouped(work),
                    share * MemoryMilliseconds(work.expert_weights * activation_bytes, device));
  };
  MachineCosts costs{
      .latency = kLaunchMilliseconds + static_cast<double>(spec.message_bytes()) / (speeds.pipeline * 1e6),
      .update_per_parameter = sharers * MemoryMilliseconds(kUpdateBytes, device),
      .dp_ms_per_byte = ms_per_byte(spec.dp_size, speeds.data)};
  for (int index = 0; index < std::ssize(spec.model.specs); ++index) {
    const LayerWork work = WorkOfLayer(spec.model, spec.micro_batch(), spec.model.FirstLayerWith(index));
    const AttentionEfficiency attention(work.attention, spec.device);
    // Adding to their FP32 gradients does not. A merged W saves that, but sorts its rows again.
    const Work& weight_grad = work.weight_grad;
    const double adding =
        share * MemoryMilliseconds(weight_grad.expert_weights * 2 * SizeOf(DType::kF32), device);
    const double sorting =
        sharers * MemoryMilliseconds(2 * weight_grad.permuted_elements * activation_bytes, device);
    const auto growth = [&](const Work& pass, double efficiency) {
      return AttentionGrowth(work.attention) *
             milliseconds({.attention_flops = pass.attention_flops}, efficiency);
    };
    costs.layers.push_back({milliseconds(work.forward, attention.forward) + with_weights(work.forward),
                            milliseconds(work.input_grad, attention.backward) + with_weights(work.input_grad),
                            milliseconds(weight_grad, attention.backward) + grouped(weight_grad) + adding,
                            spec.deterministic ? 0 : std::max(0.0, adding - sorting),
                            growth(work.forward, attention.forward),
                            growth(work.input_grad, attention.backward)});
  }
  return costs;
}

}  // namespace eagerpipe
