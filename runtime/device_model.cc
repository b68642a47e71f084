#include "runtime/device_model.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "models/work.h"

namespace eagerpipe {
namespace {

// A more specific driver name comes before one that it contains.
constexpr std::array kGpus = {
    DeviceModel{"gb200", "GB200", 2500, 80, 8000, 900, 184},
    DeviceModel{"b200", "B200", 2250, 75, 7700, 900, 178},
    DeviceModel{"h100-pcie", "H100 PCIe", 756, 51, 2000, 50, 79},
    DeviceModel{"h100-nvl", "H100 NVL", 835, 60, 3900, 300, 93},
    DeviceModel{"h100", "H100", 989, 67, 3350, 450, 79},
    DeviceModel{"h200", "H200", 989, 67, 4800, 450, 140},
    DeviceModel{"a100-40", "A100-SXM4-40GB", 312, 19.5, 1555, 300, 39},
    DeviceModel{"a100-80", "A100", 312, 19.5, 2039, 300, 79},
    DeviceModel{"l40s", "L40S", 362, 91.6, 864, 25, 44},
    DeviceModel{"rtx5090", "RTX 5090", 209.5, 104.8, 1792, 50, 31.3},
    DeviceModel{"rtx4090", "RTX 4090", 165, 82.6, 1008, 25, 23.5},
    DeviceModel{"rtx3090", "RTX 3090", 71, 35.6, 936, 25, 23.5},
};

constexpr DeviceModel kCpuCore = {"cpu", "cpu", 0.1, 0.1, 10, 5, 0};

// Shares of the data sheet that sustained work reaches on an H100.
constexpr double kMatmulEfficiency = 0.7, kBandwidthEfficiency = 0.8;
constexpr double kFp8Speedup = 1.6, kLaunchMilliseconds = 0.05, kCollectiveLaunchMilliseconds = 0.02;

// Of the peak, with the backward pass counted as twice the forward. Each pass costs as if its sequence were
// longer by a fixed number of tokens. The numbers fit cuDNN on an H100 with heads of 128: 53% forward and 28%
// backward at 2,048 tokens, and 49% over both at 8,192. Heads of 64 reach 79% of that.
struct AttentionEfficiency {
  explicit AttentionEfficiency(const RunSpec& spec) {
    if (spec.device == DeviceKind::kCpu) return;
    constexpr double kLongestMeasured = 8192, kExtraForward = 177, kExtraBackward = 2180;
    const double seq = std::min<double>(spec.seq, kLongestMeasured);
    const double ceiling = 0.58 * std::cbrt(std::min(spec.model.head_dim / 128.0, 1.0));
    forward = ceiling * seq / (seq + kExtraForward);
    backward = ceiling * seq / (seq + kExtraBackward);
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
  return {across(grid.size()), across(grid.tensor), across(grid.tensor * grid.replicas)};
}

std::string DescribeAssumptions(const RunSpec& spec, const DeviceModel& device, const LinkSpeeds& speeds) {
  const AttentionEfficiency attention(spec);
  std::string text = absl::StrFormat(
      "Products reach %g%% of %g TFLOP/s%s, attention %.0f%% forward and %.0f%% backward, and other kernels "
      "%g%% of %g GB/s. All ranks are "
      "equally fast, and data is never late.",
      100 * kMatmulEfficiency, device.PeakFlops(spec.dtype) / 1e12,
      spec.fp8 ? absl::StrFormat(" (%g times that in FP8)", kFp8Speedup) : "", 100 * attention.forward,
      100 * attention.backward, 100 * kBandwidthEfficiency, device.memory_gb_per_s);
  if (spec.ranks > 1)
    absl::StrAppendFormat(&text, " A message takes %g ms, plus its bytes at %g GB/s.", kLaunchMilliseconds,
                          speeds.pipeline);
  if (spec.tensor_ranks > 1) {
    absl::StrAppendFormat(&text,
                          " A tensor group is a ring at %g%% of %g GB/s, with %g ms more for each "
                          "collective, and nothing hides it.",
                          100 * kBandwidthEfficiency, speeds.tensor, kCollectiveLaunchMilliseconds);
  }
  if (spec.replicas > 1)
    absl::StrAppendFormat(&text, " Replicas are a ring at %g%% of %g GB/s.", 100 * kBandwidthEfficiency,
                          speeds.replicas);
  return spec.grid().size() == 1 ? text : text + " No traffic slows other traffic or compute.";
}

MachineCosts PredictCosts(const RunSpec& spec, const DeviceModel& device, const LinkSpeeds& speeds,
                          int sharers) {
  constexpr double kUpdateBytes = 4 + 16 + 14;  // a parameter: the norm reads; AdamW reads and writes
  // In a ring, each member receives all parts but its own.
  const auto ms_per_byte = [](int members, double gb_per_s) {
    return (1 - 1.0 / members) / (gb_per_s * 1e6 * kBandwidthEfficiency);
  };
  const double collective =
      spec.tensor_ranks == 1
          ? 0
          : kCollectiveLaunchMilliseconds + static_cast<double>(spec.message_bytes() * spec.tensor_ranks) *
                                                ms_per_byte(spec.tensor_ranks, speeds.tensor);
  const AttentionEfficiency attention(spec);
  const auto milliseconds = [&](const Work& work, double attention_efficiency) {
    const double flops = work.matmul_flops / (kMatmulEfficiency * (spec.fp8 ? kFp8Speedup : 1)) +
                         work.attention_flops / attention_efficiency;
    return work.collectives * collective +
           static_cast<double>(sharers) / spec.tensor_ranks *
               (1e3 * flops / device.PeakFlops(spec.dtype) +
                MemoryMilliseconds(work.moved_elements * static_cast<double>(SizeOf(spec.dtype)), device));
  };
  MachineCosts costs{
      .latency = kLaunchMilliseconds + static_cast<double>(spec.message_bytes()) / (speeds.pipeline * 1e6),
      .update_per_parameter = sharers * MemoryMilliseconds(kUpdateBytes, device),
      .replicas_per_byte = ms_per_byte(spec.replicas, speeds.replicas)};
  for (const int layer : {0, 1, 2, spec.model.layers() - 1}) {
    const LayerWork work =
        WorkOfLayer(spec.model, ShapeOf(spec.model, spec.micro_batch_size, spec.seq), layer);
    costs.layers[static_cast<int>(KindOfLayer(spec.model, layer))] = {
        milliseconds(work.forward, attention.forward), milliseconds(work.input_grad, attention.backward),
        milliseconds(work.weight_grad, attention.backward)};
  }
  return costs;
}

}  // namespace eagerpipe
