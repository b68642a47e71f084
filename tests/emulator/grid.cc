#include "tests/emulator/grid.h"

#include <alloca.h>

#include <array>
#include <bit>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <utility>

#include "absl/strings/str_format.h"
#include "tests/emulator/rules.h"

// Null unless ThreadSanitizer is linked. To it each fiber is then a thread, ordered only by barriers.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* clock);
[[gnu::weak]] void __tsan_release(void* clock);
}
// NOLINTEND(bugprone-reserved-identifier)

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace eagerpipe::emulator {

uint64_t blocks_started = 0;

namespace {

namespace context = boost::context;

struct Thread {
  context::fiber suspended;
  void* tsan_fiber = nullptr;
  uint3 index{};
  unsigned mask = 0, partners = 0;  // of its exchange: the lanes that it named, and those that came
  uint64_t value = 0;
  unsigned barriers = 0;  // passed in this block
};

// Sets of lanes. A live lane that is neither ready nor exchanging waits at the barrier.
struct Warp {
  unsigned live = 0, ready = 0, exchanging = 0;
  std::array<uint64_t, kWarpSize> values{};
};

// A thread that must wait switches straight to the next that can run. The last returns to `host_`.
class Block {
 public:
  void Prepare(const Kernel& kernel) {
    kernel_ = &kernel;
    gridDim = kernel.grid;
    blockDim = kernel.block;
    size_ = blockDim.x * blockDim.y * blockDim.z;
    warp_count_ = (size_ + kWarpSize - 1) / kWarpSize;
    if (__tsan_get_current_fiber != nullptr) host_.tsan_fiber = __tsan_get_current_fiber();
    for (unsigned i = 0; i < size_; ++i) {
      threads_[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
      if (!threads_[i].suspended) StartFiber(i);
    }
  }

  void Run() {
    ++blocks_started;
    for (unsigned i = 0; i < warp_count_; ++i) {
      const unsigned lanes = std::min(kWarpSize, size_ - i * kWarpSize);
      warps_[i].live = warps_[i].ready = ~0U >> (kWarpSize - lanes);
    }
    turn_ = 0;
    Release(&start_clock_);
    RunAnother();
    Acquire(&end_clock_);
  }

  unsigned ThreadNumber() const { return static_cast<unsigned>(current_ - threads_.data()); }
  const char* kernel_name() const { return kernel_->name; }
  unsigned InOrder(unsigned i, unsigned count) const { return kernel_->reverse ? count - 1 - i : i; }

  bool Barrier(int line, bool vote) {
    if (barrier_line_ != 0 && barrier_line_ != line) FailInKernel("threads wait at different barriers");
    barrier_line_ = line;
    votes_ |= vote;
    // Two clocks in turn, so that a thread which has run ahead hands nothing to one that is still leaving.
    char* clock = &barrier_clocks_[current_->barriers++ % 2];
    Release(clock);
    RunAnother();
    Acquire(clock);
    return verdict_;
  }

  WarpValues Exchange(unsigned mask, uint64_t value) {
    if ((mask >> Lane() & 1) == 0) FailInKernel("a lane is missing from its own mask");
    Warp& warp = warps_[ThreadNumber() / kWarpSize];
    warp.exchanging |= 1U << Lane();
    current_->mask = mask;
    current_->value = value;
    RunAnother();
    return {warp.values.data(), current_->partners};
  }

  // Unlike a shuffle, it orders the lanes' reads and writes.
  void WarpBarrier() {
    char* clock = &warp_clocks_[ThreadNumber() / kWarpSize];
    Release(clock);
    Exchange(~0U, 0);
    Acquire(clock);
  }

 private:
  static void Release(char* clock) {
    if (__tsan_release != nullptr) __tsan_release(clock);
  }
  static void Acquire(char* clock) {
    if (__tsan_acquire != nullptr) __tsan_acquire(clock);
  }

  // A fiber never ends: it serves the same thread of every block.
  void StartFiber(unsigned number) {
    constexpr size_t kStackBytes = 128 << 10;
    if (__tsan_create_fiber != nullptr) threads_[number].tsan_fiber = __tsan_create_fiber(0);
    threads_[number].suspended = context::fiber(
        std::allocator_arg, context::protected_fixedsize_stack(kStackBytes),
        [this, number](context::fiber&& from) -> context::fiber {
          previous_->suspended = std::move(from);
          asm volatile("" : : "r"(alloca(number % 61 * 192 + 64)));  // or all stacks share a few cache sets
          while (true) {
            Acquire(&start_clock_);
            current_->barriers = 0;
            kernel_->body();
            warps_[number / kWarpSize].live &= ~(1U << number % kWarpSize);
            Release(&end_clock_);
            RunAnother();
          }
        });
  }

  void RunAnother() {
    Thread* next = Next();
    if (next == current_) return;
    previous_ = std::exchange(current_, next);
    threadIdx = next->index;
    if (next->tsan_fiber != nullptr) __tsan_switch_to_fiber(next->tsan_fiber, /*without ordering*/ 1);
    context::fiber from = std::move(next->suspended).resume();
    previous_->suspended = std::move(from);
  }

  Thread* Next() {
    do {
      for (; turn_ < warp_count_; ++turn_) {
        const unsigned number = InOrder(turn_, warp_count_);
        Warp& warp = warps_[number];
        Thread* lanes = &threads_[size_t{number} * kWarpSize];
        if (warp.ready == 0 && warp.exchanging != 0) CompleteExchanges(warp, lanes);
        if (warp.ready == 0) continue;
        const int lane = kernel_->reverse ? std::bit_width(warp.ready) - 1 : std::countr_zero(warp.ready);
        warp.ready &= ~(1U << lane);
        return lanes + lane;
      }
    } while (OpenBarrier());
    return &host_;
  }

  static void CompleteExchanges(Warp& warp, Thread* lanes) {
    for (unsigned left = warp.exchanging; left != 0;) {
      const unsigned mask = lanes[std::countr_zero(left)].mask;
      unsigned group = 0;
      for (unsigned lane = 0; lane < kWarpSize; ++lane) group |= unsigned{lanes[lane].mask == mask} << lane;
      group &= left;
      left &= ~group;
      if (group != (mask & warp.live)) continue;
      for (unsigned rest = group; rest != 0; rest &= rest - 1) {
        const int lane = std::countr_zero(rest);
        warp.values[lane] = lanes[lane].value;
        lanes[lane].partners = group;
      }
      warp.ready |= group;
    }
    warp.exchanging &= ~warp.ready;
    if (warp.ready == 0) FailInKernel("the lanes of a mask never reach the same warp operation");
  }

  // False if every thread has returned.
  bool OpenBarrier() {
    if (std::exchange(barrier_line_, 0) == 0) return false;
    for (unsigned i = 0; i < warp_count_; ++i) warps_[i].ready = warps_[i].live;
    verdict_ = std::exchange(votes_, false);
    turn_ = 0;
    return true;
  }

  const Kernel* kernel_ = nullptr;
  unsigned size_ = 0, warp_count_ = 0, turn_ = 0;
  std::array<Thread, kMaxBlockThreads> threads_;
  std::array<Warp, kMaxBlockThreads / kWarpSize> warps_;
  Thread host_;
  Thread *current_ = &host_, *previous_ = nullptr;
  int barrier_line_ = 0;
  bool votes_ = false, verdict_ = false;
  char start_clock_ = 0, end_clock_ = 0;  // ThreadSanitizer knows a clock by an address
  std::array<char, 2> barrier_clocks_{};
  std::array<char, kMaxBlockThreads / kWarpSize> warp_clocks_{};
};

Block& block = *new Block;  // never destroyed, which would unwind its fibers

}  // namespace

void RunGrid(const Kernel& kernel) {
  block.Prepare(kernel);
  const dim3 grid = kernel.grid;
  for (unsigned z = 0; z < grid.z; ++z) {
    for (unsigned y = 0; y < grid.y; ++y) {
      for (unsigned x = 0; x < grid.x; ++x) {
        blockIdx = {block.InOrder(x, grid.x), block.InOrder(y, grid.y), block.InOrder(z, grid.z)};
        block.Run();
      }
    }
  }
}

unsigned Lane() { return block.ThreadNumber() % kWarpSize; }
bool Barrier(int line, bool vote) { return block.Barrier(line, vote); }
WarpValues Exchange(unsigned mask, uint64_t value) { return block.Exchange(mask, value); }

void WarpBarrier() { block.WarpBarrier(); }

void FailInKernel(const char* what) {
  Fail(absl::StrFormat("%s, in %s, block %d, thread %d", what, block.kernel_name(), blockIdx.x,
                       block.ThreadNumber()));
}

}  // namespace eagerpipe::emulator
