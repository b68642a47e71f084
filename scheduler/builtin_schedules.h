#pragma once

#include "scheduler/schedule.h"

namespace eagerpipe {

// Each has one stage per rank. Stage s of P runs w forwards, then a backward and a forward in turn, then the
// remaining backwards.

// w = M: every micro-batch is live at once.
Schedule FThenB(int ranks, int micro_batches);

// w = min(M, P - s): the least memory that keeps the pipeline full.
Schedule OneFOneB(int ranks, int micro_batches);

// w = min(M, 2(P - s) - 1): a message is sent a whole job before it is needed, which hides a slow link.
Schedule Eager1F1B(int ranks, int micro_batches);

}  // namespace eagerpipe
