#pragma once

#include "launch/flags/settings.h"
#include "runtime/checkpoint/manifest.h"

// The flags that a checkpoint records, by their name with its dashes.
namespace eagerpipe {

TextByName RecordedFlags(const Settings& settings);

// The reverse. Flags that this release does not take are left out.
Settings SettingsOf(const TextByName& saved);

// The saved value of each flag whose default would delete checkpoints, make the rate jump, stop balancing
// the experts or resize the embedding, if it is not given.
void InheritFlags(const TextByName& saved, Settings& settings);

bool HaveSameRateFlags(const TextByName& saved, const Settings& settings);

}  // namespace eagerpipe
