#include "kernels/device/cpu_device.h"

#include <glog/logging.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <future>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"

namespace eagerpipe {
namespace {

using Clock = std::chrono::steady_clock;

class CpuEvent final : public Event {
 public:
  bool Done() const override {
    return !latest.valid() || latest.wait_for(Clock::duration::zero()) == std::future_status::ready;
  }

  double MillisecondsSince(const Event& earlier) const override {
    const auto& start = static_cast<const CpuEvent&>(earlier);
    CHECK(latest.valid() && Done() && start.latest.valid() && start.Done());
    return std::chrono::duration<double, std::milli>(latest.get() - start.latest.get()).count();
  }

  std::optional<double> HostTime() const override {
    return std::chrono::duration<double, std::milli>(latest.get().time_since_epoch()).count();
  }

  std::shared_future<Clock::time_point> latest;
};

struct CpuGraph final : Graph {
  explicit CpuGraph(CpuStream& on) : stream(on) {}

  void Launch() override {
    stream.Enqueue([this] {
      for (const auto& task : tasks) task();
    });
  }

  CpuStream& stream;
  std::vector<std::function<void()>> tasks;
};

// A line of /proc/meminfo, capped by the container's limit if there is one.
int64_t HostMemoryBytes(const std::string& key) {
  std::ifstream meminfo("/proc/meminfo");
  std::string word;
  while (meminfo >> word && word != key) {
  }
  int64_t kibibytes = 0, limit = 0;
  const int64_t bytes = meminfo >> kibibytes ? kibibytes * 1024 : std::numeric_limits<int64_t>::max();
  return std::ifstream("/sys/fs/cgroup/memory.max") >> limit ? std::min(bytes, limit) : bytes;
}

}  // namespace

CpuStream::CpuStream() : worker_([this] { Work(); }) {}

CpuStream::~CpuStream() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_one();
  worker_.join();
}

void CpuStream::Enqueue(std::function<void()> task) {
  captured_ != nullptr ? captured_->push_back(std::move(task)) : Submit(std::move(task));
}

void CpuStream::Submit(std::function<void()> task) {
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  has_work_.notify_one();
}

void CpuStream::Record(Event& event) {
  auto reached = std::make_shared<std::promise<Clock::time_point>>();
  static_cast<CpuEvent&>(event).latest = reached->get_future().share();
  Enqueue([reached] { reached->set_value(Clock::now()); });
}

void CpuStream::Wait(const Event& event) {
  const auto& latest = static_cast<const CpuEvent&>(event).latest;
  if (latest.valid()) Enqueue([latest] { latest.wait(); });
}

void CpuStream::Copy(Tensor to, Tensor from) {
  CHECK_EQ(to.bytes(), from.bytes());
  Enqueue([=] { std::memcpy(to.data, from.data, from.bytes()); });
}

void CpuStream::Zero(Tensor tensor) {
  Enqueue([=] { std::memset(tensor.data, 0, tensor.bytes()); });
}

std::unique_ptr<Graph> CpuStream::Capture(const std::function<void()>& enqueue) {
  auto graph = std::make_unique<CpuGraph>(*this);
  captured_ = &graph->tasks;
  enqueue();
  captured_ = nullptr;
  return graph;
}

bool CpuStream::Idle() const {
  const std::scoped_lock lock(mutex_);
  return tasks_.empty();
}

void CpuStream::Synchronize() {
  std::unique_lock lock(mutex_);
  is_idle_.wait(lock, [this] { return tasks_.empty(); });
}

void CpuStream::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    const std::function<void()> task = std::move(tasks_.front());
    lock.unlock();
    task();
    lock.lock();
    tasks_.pop_front();
    if (tasks_.empty()) is_idle_.notify_all();
  }
}

CpuDevice::CpuDevice(int threads)
    : threads_(threads),
      info_{.kind = DeviceKind::kCpu,
            .name = absl::StrFormat("cpu (%d thread%s)", threads, threads == 1 ? "" : "s")} {}

absl::StatusOr<Memory> CpuDevice::Allocate(int64_t bytes, MemoryKind /*kind*/) {
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t alignment = bytes >= kHugePage ? kHugePage : 256;
  const int64_t rounded = RoundUp(std::max<int64_t>(bytes, 1), alignment);
  auto* block = static_cast<std::byte*>(std::aligned_alloc(alignment, rounded));
  if (block == nullptr) {
    return absl::ResourceExhaustedError(absl::StrFormat("cannot allocate %d bytes of host memory", bytes));
  }
  if (alignment == kHugePage) madvise(block, rounded, MADV_HUGEPAGE);
  return Memory(block, [](std::byte* memory) { std::free(memory); });
}

std::unique_ptr<Stream> CpuDevice::CreateStream(StreamPriority /*priority*/) {
  return std::make_unique<CpuStream>();
}

std::unique_ptr<Event> CpuDevice::CreateEvent() { return std::make_unique<CpuEvent>(); }

int64_t CpuDevice::FreeBytes() const { return HostMemoryBytes("MemAvailable:"); }

int64_t CpuDevice::TotalBytes() const { return HostMemoryBytes("MemTotal:"); }

}  // namespace eagerpipe
