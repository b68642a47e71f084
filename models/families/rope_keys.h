#pragma once

#include "models/families/family.h"

namespace eagerpipe {

// RoPE's keys, as transformers 5 reads them. Version 4 wrote rope_theta and rope_scaling; version 5 writes
// both inside rope_parameters.

// Those of a family with one RoPE, as a single object.
nlohmann::json GatherRopeKeys(ConfigKeys& keys);

// The RoPE that such an object describes. Only with `may_be_partial` can it leave part of a head unrotated.
RopeSpec RopeOfKeys(ConfigKeys& keys, const nlohmann::json& rope, int head_dim, bool may_be_partial = false);

inline RopeSpec ReadRope(ConfigKeys& keys, int head_dim) {
  return RopeOfKeys(keys, GatherRopeKeys(keys), head_dim);
}

// For a family whose windowed and full layers each have their own. rope_theta and rope_scaling are the full
// layers'.
struct RopeByLayerType {
  RopeSpec sliding, full;
};
RopeByLayerType ReadRopeByLayerType(ConfigKeys& keys, int head_dim, double default_sliding_theta);

// Rewrites a config so that transformers 4 reads the same RoPE: it would ignore rope_parameters, and silently
// take its defaults. `local_theta_key` may be null.
void UseOlderRopeKeys(nlohmann::json& config, const char* local_theta_key);

}  // namespace eagerpipe
