#pragma once

#include "scheduler/schedule.h"

// P is the number of ranks, M of micro-batches, and s a stage. All take any M.
namespace eagerpipe {

// One stage per rank. It runs w forwards, then a backward and a forward in turn, then the remaining
// backwards. These take K slices: a job is then a slice's, and w is K - 1 more (arXiv 2406.03488).

// w = M: every micro-batch is live at once.
Schedule FThenB(const ScheduleSize& size);

// w = min(M, P - s): the least memory that keeps the pipeline full.
Schedule OneFOneB(const ScheduleSize& size);

// w = min(M, 2(P - s) - 1): a message is sent a whole job before it is needed, which hides a slow link.
Schedule Eager1F1B(const ScheduleSize& size);

// The two above with B split, and W put off by s or 2s micro-batches so that it fills the bubbles (arXiv
// 2401.10241). Every rank then needs the first rank's memory.
Schedule ZeroBubbleH1(const ScheduleSize& size);
Schedule ZeroBubbleH2(const ScheduleSize& size);

// The rank of each stage: in turn, or out and back again.
std::vector<int> LoopPlacement(int ranks, int stages_per_rank);
std::vector<int> VPlacement(int ranks, int stages_per_rank);

// Rank r holds stages r, r + P and so on, which divides 1F1B's bubble by their number (arXiv 2104.04473).
Schedule Interleaved(const ScheduleSize& size);

// Rank r holds stages r and 2P - 1 - r, so the first rank also starts the backward pass (arXiv 2401.10241).
Schedule ZeroBubbleV(const ScheduleSize& size);

}  // namespace eagerpipe
