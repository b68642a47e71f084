// The CUDA runtime's streams, events and graphs.
#include "tests/emulator/streams.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "tests/emulator/gpus.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/rules.h"

namespace eagerpipe::emulator {

using Clock = std::chrono::steady_clock;
using Poll = std::function<bool()>;

// One cudaEventRecord.
struct Record {
  bool done = false;
  Clock::time_point time;
};

}  // namespace eagerpipe::emulator

// NOLINTBEGIN(readability-identifier-naming): CUDA's handles point to these.
struct CUevent_st {
  int gpu;
  std::shared_ptr<eagerpipe::emulator::Record> latest;
};
struct CUgraph_st {
  std::vector<std::function<void()>> work;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
  int gpu, queue;
  std::deque<eagerpipe::emulator::Poll> work;  // what runs stays at the front
  bool front_has_started = false;
  eagerpipe::emulator::Clock::time_point last_end;  // of work other than a record
  cudaGraph_t capture = nullptr;
};
// NOLINTEND(readability-identifier-naming)

namespace eagerpipe::emulator {
namespace {

thread_local bool capturing = false;

class Worker {
 public:
  static Worker& Get() {
    static Worker& worker = *new Worker;  // never destroyed, since its thread never ends
    return worker;
  }

  cudaStream_t CreateStream() {
    const std::lock_guard lock(mutex_);
    const int gpu = CurrentGpu(), queue = gpu * HardwareQueues() + streams_made_[gpu]++ % HardwareQueues();
    return &streams_.emplace_back(CUstream_st{gpu, queue});
  }

  void Add(cudaStream_t stream, Poll poll) {
    const std::lock_guard lock(mutex_);
    if (stream->work.empty()) busy_.push_back(stream);
    stream->work.push_back(std::move(poll));
    queues_[stream->queue].push_back(stream);
    has_work_.notify_one();
  }

  // `read` may look at streams and records.
  template <typename Read>
  auto Locked(Read read) {
    const std::lock_guard lock(mutex_);
    return read();
  }

  template <typename Done>
  cudaError_t Await(Done done) {
    RequireNoCapture();
    std::unique_lock lock(mutex_);
    progressed_.wait(lock, done);
    return cudaSuccess;
  }

  // It lingers before it says no, or hosts that poll would take the cores that the workers need.
  template <typename Done>
  cudaError_t Query(Done done) {
    RequireNoCapture();
    std::unique_lock lock(mutex_);
    if (done()) return cudaSuccess;
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    return cudaErrorNotReady;
  }

  // A GPU reaches a record within microseconds, so the time that the worker takes to get there is left out.
  void AddRecord(cudaStream_t stream, const std::shared_ptr<Record>& record) {
    Add(stream, [this, stream, record, enqueued = Clock::now()] {
      const std::lock_guard lock(mutex_);
      *record = {true, std::max(enqueued, stream->last_end)};
      progressed_.notify_all();
      return true;
    });
  }

  cudaError_t AwaitGpu(int gpu) {
    return Await([&] { return std::ranges::count(busy_, gpu, &CUstream_st::gpu) == 0; });
  }

 private:
  Worker() : queues_(static_cast<size_t>(kGpus) * HardwareQueues()) {
    std::thread([this] { Serve(); }).detach();
  }

  [[noreturn]] void Serve() {
    LetThisThreadUseDeviceMemory();
    std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
    std::unique_lock lock(mutex_);
    for (size_t stalls = 0;;) {
      has_work_.wait(lock, [this] { return !busy_.empty(); });
      stalls = Advance(*busy_[random() % busy_.size()], lock) ? 0 : stalls + 1;
      if (stalls <= 4 * busy_.size()) continue;
      has_work_.wait_for(lock, std::chrono::microseconds(100));  // all wait for other processes
      stalls = 0;
    }
  }

  // Whether the stream's first piece of work finished.
  bool Advance(CUstream_st& stream, std::unique_lock<std::mutex>& lock) {
    if (!stream.front_has_started) {
      if (queues_[stream.queue].front() != &stream) return false;
      queues_[stream.queue].pop_front();
      stream.front_has_started = true;
    }
    const Poll& poll = stream.work.front();
    UseGpu(stream.gpu);
    lock.unlock();
    const bool finished = poll();
    lock.lock();
    if (!finished) return false;
    stream.work.pop_front();
    stream.front_has_started = false;
    if (!stream.work.empty()) return true;
    std::erase(busy_, &stream);
    progressed_.notify_all();
    return true;
  }

  std::mutex mutex_;
  std::condition_variable has_work_, progressed_;
  std::deque<CUstream_st> streams_;               // kept, since a destroyed stream's work goes on
  std::vector<cudaStream_t> busy_;                // those that have work
  std::vector<std::deque<cudaStream_t>> queues_;  // the stream of each piece of work that has not started
  std::array<int, kGpus> streams_made_{};
};

bool IsDone(cudaEvent_t event) { return event->latest == nullptr || event->latest->done; }

void RequireUsable(cudaStream_t stream) {
  Require(stream != nullptr, "nothing uses the default stream");
  Require(stream->gpu == CurrentGpu(), "a stream is used on its own GPU");
}

void RequireUncaptured(cudaStream_t stream) {
  RequireUsable(stream);
  Require(stream->capture == nullptr, "a graph holds no events and no communication");
}

}  // namespace

int HardwareQueues() {
  static const int count = [] {
    const char* asked = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    return asked == nullptr ? 8 : static_cast<int>(std::clamp(std::strtol(asked, nullptr, 10), 1L, 32L));
  }();
  return count;
}

void Enqueue(cudaStream_t stream, std::function<void()> work) {
  RequireUsable(stream);
  if (stream->capture != nullptr) return stream->capture->work.push_back(std::move(work));
  EnqueueWaiting(stream, [work = std::move(work)] {
    work();
    return true;
  });
}

void EnqueueWaiting(cudaStream_t stream, std::function<bool()> poll) {
  RequireUncaptured(stream);
  Worker::Get().Add(stream, [stream, poll = std::move(poll)] {
    const bool finished = poll();
    stream->last_end = Clock::now();
    return finished;
  });
}

void RequireNoCapture() { Require(!capturing, "nothing waits, asks or allocates during a capture"); }

}  // namespace eagerpipe::emulator

using namespace eagerpipe::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  *stream = Worker::Get().CreateStream();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return Worker::Get().Await([=] { return stream->work.empty(); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return Worker::Get().Query([=] { return stream->work.empty(); });
}

cudaError_t cudaDeviceSynchronize() { return Worker::Get().AwaitGpu(CurrentGpu()); }

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st{CurrentGpu()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  RequireUncaptured(stream);
  if (event->gpu != stream->gpu) return Report(cudaErrorInvalidResourceHandle);
  event->latest = std::make_shared<Record>();
  Worker::Get().AddRecord(stream, event->latest);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  EnqueueWaiting(stream, [record = event->latest] { return record == nullptr || record->done; });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return Worker::Get().Query([=] { return IsDone(event); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return Worker::Get().Await([=] { return IsDone(event); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
  if (from->latest == nullptr || to->latest == nullptr || from->gpu != to->gpu)
    return Report(cudaErrorInvalidResourceHandle);
  return Worker::Get().Locked([=] {
    if (!IsDone(from) || !IsDone(to)) return cudaErrorNotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(to->latest->time - from->latest->time).count();
    return cudaSuccess;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  RequireNoCapture();
  capturing = true;
  stream->capture = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  capturing = false;
  *graph = std::exchange(stream->capture, nullptr);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*executable*/, cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const std::function<void()>& work : executable->work) Enqueue(stream, work);
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
