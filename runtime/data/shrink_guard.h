#pragma once

namespace eagerpipe {

// Reading a mapped file past an end that has moved raises SIGBUS. While this lives, its thread reads zeros
// there instead, so that the run can name the file and save its last step.
class ShrinkGuard {
 public:
  ShrinkGuard();
  ShrinkGuard(const ShrinkGuard&) = delete;
  ShrinkGuard& operator=(const ShrinkGuard&) = delete;
  ~ShrinkGuard();

  // Whether this thread has read such zeros since its guard was made.
  static bool Tripped();
};

}  // namespace eagerpipe
