#pragma once

#include <string>
#include <vector>

#include "launch/flags/megatron/foreign_flags.h"
#include "launch/flags/settings.h"

namespace eagerpipe {

// Turns Megatron-LM's flags into ours, of which only the model's shape then keeps its spelling, and writes
// `settings.notice`. Translating the result again changes nothing, so run.flags repeats the run. Returns all
// that stands in the way.
std::vector<std::string> TranslateMegatronFlags(Command command, int ranks, const ForeignFlags& foreign,
                                                Settings& settings);

}  // namespace eagerpipe
