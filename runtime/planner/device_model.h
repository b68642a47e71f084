#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/engine/run_spec.h"
#include "runtime/planner/machine_costs.h"

namespace eagerpipe {

// A device's data-sheet figures.
struct DeviceModel {
  const char* name;         // for --gpu
  const char* driver_name;  // a part of the name that the driver reports
  double bf16_tflops;       // dense, with FP32 accumulation
  double fp32_tflops;
  double memory_gb_per_s;
  double link_gb_per_s;  // to another GPU of the host, one way
  double memory_gib;
  int compute_capability = 0;  // 90 for 9.0

  double PeakFlops(DType dtype) const { return 1e12 * (dtype == DType::kF32 ? fp32_tflops : bf16_tflops); }
};

// Whether cuDNN has a backward pass for the run's heads. Its front end has the limits.
bool HasFastAttention(const RunSpec& spec, const DeviceModel& device);

std::vector<std::string> GpuNames();

// Null if there is no such model. `name` is one of `GpuNames`.
const DeviceModel* FindGpuModel(const std::string& name);
const DeviceModel* RecogniseGpu(const DeviceInfo& info);

// The best model at hand. Splits and transfer orders depend only on ratios, which vary little.
const DeviceModel& ClosestModel(const DeviceInfo& info);

// One way, in GB/s. The defaults are a slow network's.
struct LinkSpeeds {
  double pipeline = 3, tensor = 3, data = 3;
};

// A group that fits inside a host has the GPUs' own links. Between hosts, each GPU has `network_gb_per_s`.
LinkSpeeds SpeedsOf(const Grid& grid, const DeviceModel& device, int gpus_per_host, double network_gb_per_s);

// What `PredictCosts` takes for granted, in sentences.
std::string DescribeAssumptions(const RunSpec& spec, const DeviceModel& device, const LinkSpeeds& speeds);

// What the data sheet predicts. Each rank has 1 / `sharers` of the device.
MachineCosts PredictCosts(const RunSpec& spec, const DeviceModel& device, const LinkSpeeds& speeds,
                          int sharers = 1);

}  // namespace eagerpipe
