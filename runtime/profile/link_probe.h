#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "comm/links.h"

namespace eagerpipe {

struct LinkReport {
  Route route;
  double latency_us = 0;  // half a small message's round trip
  double gigabytes_per_s = 0;
  int64_t wrong_words = 0;  // of 32 bits, over all messages
};

// Collective. Measures both directions between each rank and the next, and between the last and the first,
// one pair at a time. All ranks get all reports.
absl::StatusOr<std::vector<LinkReport>> ProbeLinks(Peers& peers, Device& device, const Transport& transport);

}  // namespace eagerpipe
