#pragma once

#include "runtime/monitor/config.h"
#include "runtime/monitor/labels.h"
#include "runtime/report/event_file.h"

namespace eagerpipe::monitor {

// Adds one point a step to each tensor's curves, tagged <kind>/<name>/<statistic>. An activation's point
// covers all micro-batches and data-parallel ranks. What differs between ranks has a curve for each.
void AddCurves(EventFile& events, int64_t step, const StepReadings& readings, const Config& config,
               const Labels& labels);

}  // namespace eagerpipe::monitor
