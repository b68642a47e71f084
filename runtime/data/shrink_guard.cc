#include "runtime/data/shrink_guard.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <mutex>

namespace eagerpipe {
namespace {

thread_local std::atomic<bool> thread_is_guarded = false, guard_has_tripped = false;

std::mutex guards_mutex;
int live_guards = 0;
struct sigaction unguarded_action{};

// The read is tried again on return: in a page of zeros, or else under the process's own handler.
void OnBusError(int /*number*/, siginfo_t* fault, void* /*context*/) {
  const auto page = static_cast<uintptr_t>(getpagesize());
  char* start = static_cast<char*>(fault->si_addr) - reinterpret_cast<uintptr_t>(fault->si_addr) % page;
  if (thread_is_guarded && fault->si_code == BUS_ADRERR &&
      mmap(start, page, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED) {
    guard_has_tripped = true;
    return;
  }
  sigaction(SIGBUS, &unguarded_action, nullptr);
}

}  // namespace

ShrinkGuard::ShrinkGuard() {
  guard_has_tripped = false;
  thread_is_guarded = true;
  const std::scoped_lock lock(guards_mutex);
  struct sigaction action{};
  action.sa_sigaction = OnBusError;
  action.sa_flags = SA_SIGINFO;
  if (live_guards++ == 0) sigaction(SIGBUS, &action, &unguarded_action);
}

ShrinkGuard::~ShrinkGuard() {
  thread_is_guarded = false;
  const std::scoped_lock lock(guards_mutex);
  if (--live_guards == 0) sigaction(SIGBUS, &unguarded_action, nullptr);
}

bool ShrinkGuard::Tripped() { return guard_has_tripped; }

}  // namespace eagerpipe
