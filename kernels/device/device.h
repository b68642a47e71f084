#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/device/tensor.h"

namespace eagerpipe {

// A timed point in a stream, with CUDA's rules on both back ends: only the latest record counts, and an
// event that was never recorded is done.
class Event {
 public:
  virtual ~Event() = default;

  // Never blocks.
  virtual bool Done() const = 0;

  // Both events are recorded and done. They may be on different streams of one device.
  virtual double MillisecondsSince(const Event& earlier) const = 0;

  // When it was reached, in milliseconds on the host's steady clock, if that is the device's clock.
  virtual std::optional<double> HostTime() const { return std::nullopt; }
};

// Work that was captured once, to be enqueued again at the cost of one launch.
class Graph {
 public:
  virtual ~Graph() = default;

  // Onto the stream that captured it.
  virtual void Launch() = 0;
};

// An in-order queue of device work, fed by one host thread. Only `Synchronize` blocks.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual void Record(Event& event) = 0;

  // Later work waits for the event's latest record at the time of this call.
  virtual void Wait(const Event& event) = 0;

  // Between device memory and device or pinned host memory. Sizes in bytes are equal.
  virtual void Copy(Tensor to, Tensor from) = 0;

  virtual void Zero(Tensor tensor) = 0;

  // Keeps what `enqueue` puts on this stream, without running it. That may use no event, and must have run
  // before.
  virtual std::unique_ptr<Graph> Capture(const std::function<void()>& enqueue) = 0;

  // Names the work enqueued between the two calls, for Nsight.
  virtual void BeginRange(const std::string& /*name*/) {}
  virtual void EndRange() {}

  // Whether everything enqueued has finished.
  virtual bool Idle() const = 0;

  virtual void Synchronize() = 0;
};

enum class DeviceKind : uint8_t { kCpu, kCuda };
enum class StreamPriority : uint8_t { kNormal, kHigh };
enum class MemoryKind : uint8_t { kDevice, kPinnedHost };

struct DeviceInfo {
  DeviceKind kind = DeviceKind::kCpu;
  std::string name;
  std::string uuid;  // empty for a CPU
};

using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// What one rank computes on. It outlives its streams, events and memory.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;

  // Aligned to 256 bytes, and not cleared.
  virtual absl::StatusOr<Memory> Allocate(int64_t bytes, MemoryKind kind) = 0;

  virtual std::unique_ptr<Stream> CreateStream(StreamPriority priority) = 0;
  virtual std::unique_ptr<Event> CreateEvent() = 0;

  // As the driver or the operating system reports them, for all processes on the device together.
  virtual int64_t FreeBytes() const = 0;
  virtual int64_t TotalBytes() const = 0;
};

}  // namespace eagerpipe
