#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/run_spec.h"
#include "scheduler/simulator.h"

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

  double PeakFlops(DType dtype) const { return 1e12 * (dtype == DType::kF32 ? fp32_tflops : bf16_tflops); }
};

std::vector<std::string> GpuNames();

// Null if there is no such model. `name` is one of `GpuNames`.
const DeviceModel* FindGpuModel(const std::string& name);
const DeviceModel* RecogniseGpu(const DeviceInfo& info);

// The best model at hand. Splits and transfer orders depend only on ratios, which vary little.
const DeviceModel& ClosestModel(const DeviceInfo& info);

// Predicted milliseconds of each layer, for one micro-batch.
std::vector<StageCost> LayerCosts(const RunSpec& spec, const DeviceModel& device);

// Predicted milliseconds to update this many parameters.
double OptimizerMilliseconds(int64_t parameters, const DeviceModel& device);

// Predicted milliseconds to move one message.
double TransferMilliseconds(const RunSpec& spec, double gb_per_s);

}  // namespace eagerpipe
