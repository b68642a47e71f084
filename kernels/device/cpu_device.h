#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/device/device.h"

namespace eagerpipe {

// A worker thread with a queue, so that the CPU runs the same asynchronous executor as a GPU.
class CpuStream : public Stream {
 public:
  CpuStream();
  ~CpuStream() override;  // finishes the queue first

  void Enqueue(std::function<void()> task);

  void Record(Event& event) override;
  void Wait(const Event& event) override;
  void Copy(Tensor to, Tensor from) override;
  void Zero(Tensor tensor) override;
  std::unique_ptr<Graph> Capture(const std::function<void()>& enqueue) override;
  bool Idle() const override;
  void Synchronize() override;

  // Puts a task that is not being captured into the queue. Tests override it to misbehave.
  virtual void Submit(std::function<void()> task);

 private:
  void Work();

  mutable std::mutex mutex_;
  std::condition_variable has_work_, is_idle_;
  std::deque<std::function<void()>> tasks_;  // the running task stays at the front
  std::vector<std::function<void()>>* captured_ = nullptr;
  bool stopping_ = false;
  std::thread worker_;
};

class CpuDevice : public Device {
 public:
  // `threads` is how many cores one operation may use.
  explicit CpuDevice(int threads);

  int threads() const { return threads_; }

  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<Memory> Allocate(int64_t bytes, MemoryKind kind) override;
  std::unique_ptr<Stream> CreateStream(StreamPriority priority) override;
  std::unique_ptr<Event> CreateEvent() override;
  int64_t FreeBytes() const override;
  int64_t TotalBytes() const override;

 private:
  int threads_;
  DeviceInfo info_;
};

}  // namespace eagerpipe
