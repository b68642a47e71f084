#include <glog/logging.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <string>

#include "absl/strings/escaping.h"
#include "kernels/device/cuda_stream.h"
#include "kernels/device/gpu.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

bool QuerySaysDone(cudaError_t result) {
  if (result == cudaErrorNotReady) return false;
  DieIfError(ToStatus(result, "work on the GPU"));
  return true;
}

class CudaEvent final : public Event {
 public:
  CudaEvent() { EP_OR_DIE(cudaEventCreate(&event_)); }
  ~CudaEvent() override { cudaEventDestroy(event_); }

  static cudaEvent_t Native(const Event& event) { return static_cast<const CudaEvent&>(event).event_; }

  bool Done() const override { return QuerySaysDone(cudaEventQuery(event_)); }

  double MillisecondsSince(const Event& earlier) const override {
    float milliseconds = 0;
    EP_OR_DIE(cudaEventElapsedTime(&milliseconds, Native(earlier), event_));
    return milliseconds;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

class CudaGraph final : public Graph {
 public:
  CudaGraph(cudaStream_t stream, const std::function<void()>& enqueue) : stream_(stream) {
    cudaGraph_t graph = nullptr;
    EP_OR_DIE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    enqueue();
    EP_OR_DIE(cudaStreamEndCapture(stream, &graph));
    EP_OR_DIE(cudaGraphInstantiate(&executable_, graph));
    EP_OR_DIE(cudaGraphDestroy(graph));
    EP_OR_DIE(cudaGraphUpload(executable_, stream));  // or the first launch would allocate
  }
  ~CudaGraph() override { cudaGraphExecDestroy(executable_); }

  void Launch() override { EP_OR_DIE(cudaGraphLaunch(executable_, stream_)); }

 private:
  cudaStream_t stream_;
  cudaGraphExec_t executable_ = nullptr;
};

class CudaStream final : public Stream {
 public:
  explicit CudaStream(StreamPriority priority) {
    int lowest = 0, highest = 0;
    EP_OR_DIE(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    EP_OR_DIE(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking,
                                           priority == StreamPriority::kHigh ? highest : lowest));
  }
  ~CudaStream() override { cudaStreamDestroy(stream_); }

  cudaStream_t native() const { return stream_; }

  void Record(Event& event) override { EP_OR_DIE(cudaEventRecord(CudaEvent::Native(event), stream_)); }
  void Wait(const Event& event) override {
    EP_OR_DIE(cudaStreamWaitEvent(stream_, CudaEvent::Native(event)));
  }

  void Copy(Tensor to, Tensor from) override {
    CHECK_EQ(to.bytes(), from.bytes());
    EP_OR_DIE(cudaMemcpyAsync(to.data, from.data, from.bytes(), cudaMemcpyDefault, stream_));
  }

  void Zero(Tensor tensor) override { EP_OR_DIE(cudaMemsetAsync(tensor.data, 0, tensor.bytes(), stream_)); }
  std::unique_ptr<Graph> Capture(const std::function<void()>& enqueue) override {
    return std::make_unique<CudaGraph>(stream_, enqueue);
  }
  void BeginRange(const std::string& name) override { nvtxRangePushA(name.c_str()); }
  void EndRange() override { nvtxRangePop(); }

  bool Idle() const override { return QuerySaysDone(cudaStreamQuery(stream_)); }
  void Synchronize() override { EP_OR_DIE(cudaStreamSynchronize(stream_)); }

 private:
  cudaStream_t stream_ = nullptr;
};

// As nvidia-smi prints it.
std::string FormatUuid(const cudaUUID_t& uuid) {
  std::string text = absl::BytesToHexString(absl::string_view(uuid.bytes, sizeof(uuid.bytes)));
  for (const int position : {20, 16, 12, 8}) text.insert(position, "-");
  return "GPU-" + text;
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const cudaDeviceProp& properties)
      : info_{.kind = DeviceKind::kCuda, .name = properties.name, .uuid = FormatUuid(properties.uuid)} {}

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<Memory> Allocate(int64_t bytes, MemoryKind kind) override {
    const bool pinned = kind == MemoryKind::kPinnedHost;
    const size_t size = std::max<int64_t>(bytes, 1);
    void* block = nullptr;
    const std::string what =
        absl::StrFormat("allocating %d bytes %s", bytes, pinned ? "pinned" : "on the GPU");
    EP_RETURN_IF_ERROR(
        ToStatus(pinned ? cudaMallocHost(&block, size) : cudaMalloc(&block, size), what.c_str()));
    return Memory(static_cast<std::byte*>(block),
                  [pinned](std::byte* memory) { pinned ? cudaFreeHost(memory) : cudaFree(memory); });
  }

  std::unique_ptr<Stream> CreateStream(StreamPriority priority) override {
    return std::make_unique<CudaStream>(priority);
  }
  std::unique_ptr<Event> CreateEvent() override { return std::make_unique<CudaEvent>(); }

  int64_t FreeBytes() const override { return FreeAndTotal().first; }
  int64_t TotalBytes() const override { return FreeAndTotal().second; }

 private:
  static std::pair<int64_t, int64_t> FreeAndTotal() {
    size_t free = 0, total = 0;
    EP_OR_DIE(cudaMemGetInfo(&free, &total));
    return {free, total};
  }

  DeviceInfo info_;
};

}  // namespace

absl::Status ToStatus(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // so that a later launch does not report it again
  return absl::InternalError(absl::StrFormat("%s failed: %s", call, cudaGetErrorString(error)));
}

cudaStream_t NativeStream(Stream& stream) { return static_cast<CudaStream&>(stream).native(); }

absl::StatusOr<int> CountGpus() {
  int count = 0;
  const absl::Status status = ToStatus(cudaGetDeviceCount(&count), "starting CUDA");
  if (status.ok()) return count;
  if (!NvidiaGpuIsPresent()) return 0;
  return status;
}

cudaDeviceProp CurrentGpuProperties() {
  int ordinal = 0;
  cudaDeviceProp properties;
  EP_OR_DIE(cudaGetDevice(&ordinal));
  EP_OR_DIE(cudaGetDeviceProperties(&properties, ordinal));
  return properties;
}

absl::StatusOr<std::unique_ptr<Device>> OpenGpu(int ordinal) {
  cudaDeviceProp properties;
  EP_RETURN_IF_ERROR(ToStatus(cudaGetDeviceProperties(&properties, ordinal), "finding a GPU"));
  if (properties.major < 8) {
    return absl::FailedPreconditionError(
        absl::StrFormat("%s has compute capability %d.%d, and eagerpipe needs 8.0 or newer", properties.name,
                        properties.major, properties.minor));
  }
  EP_RETURN_IF_ERROR(ToStatus(cudaSetDevice(ordinal), "opening the GPU"));
  return std::make_unique<CudaDevice>(properties);
}

}  // namespace eagerpipe
