#include <atomic>
#include <chrono>
#include <mutex>
#include <random>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "comm/handshake_link.h"
#include "comm/local_group.h"
#include "kernels/device/cpu_device.h"
#include "tests/support/checks.h"
#include "tests/support/training.h"

namespace eagerpipe {
namespace {

using std::chrono::microseconds;

// How the streams of a `FaultyDevice` misbehave.
struct StreamFaults {
  bool jitter = false;        // tasks are delayed at random
  bool one_queue = false;     // all streams share a queue, as with CUDA_DEVICE_MAX_CONNECTIONS=1
  microseconds copy_delay{};  // on link streams
  bool drop_one_compute_wait = false;
};

class FaultyStream final : public CpuStream {
 public:
  FaultyStream(const StreamFaults& faults, bool is_link, CpuStream& shared, unsigned seed)
      : faults_(faults), is_link_(is_link), shared_(shared), random_(seed) {}
  ~FaultyStream() override { FaultyStream::Synchronize(); }

  void Submit(std::function<void()> task) override {
    if (faults_.jitter && random_() % (is_link_ ? 3 : 10) == 0) Sleep(microseconds(random_() % 2000));
    faults_.one_queue ? shared_.Enqueue(std::move(task)) : CpuStream::Submit(std::move(task));
  }

  void Copy(Tensor to, Tensor from) override {
    if (is_link_ && faults_.copy_delay.count() > 0) Sleep(faults_.copy_delay);
    CpuStream::Copy(to, from);
  }

  void Wait(const Event& event) override {
    if (is_link_ || !std::exchange(faults_.drop_one_compute_wait, false)) CpuStream::Wait(event);
  }

  bool Idle() const override { return faults_.one_queue ? shared_.Idle() : CpuStream::Idle(); }
  void Synchronize() override { faults_.one_queue ? shared_.Synchronize() : CpuStream::Synchronize(); }

 private:
  void Sleep(microseconds time) {
    Enqueue([time] { std::this_thread::sleep_for(time); });
  }

  StreamFaults faults_;
  bool is_link_;
  CpuStream& shared_;
  std::minstd_rand random_;
};

class FaultyDevice final : public CpuDevice {
 public:
  FaultyDevice(const StreamFaults& faults, int rank)
      : CpuDevice(1), faults_(faults), next_seed_(100 * rank + 1) {}

  std::unique_ptr<Stream> CreateStream(StreamPriority priority) override {
    ++created;
    return std::make_unique<FaultyStream>(faults_, priority == StreamPriority::kHigh, shared_, next_seed_++);
  }

  absl::StatusOr<Memory> Allocate(int64_t bytes, MemoryKind kind) override {
    ++created;
    return CpuDevice::Allocate(bytes, kind);
  }

  std::unique_ptr<Event> CreateEvent() override {
    ++created;
    return CpuDevice::CreateEvent();
  }

  static inline thread_local int created = 0;  // by this rank

 private:
  StreamFaults faults_;
  CpuStream shared_;
  unsigned next_seed_;
};

// What this rank has launched that can block its device, in order.
thread_local std::string blocking_launches;

// Like NCCL: a transfer occupies its stream until the other end's is running too, unless it is a send that
// fits the buffer, which holds one message.
class RendezvousLink final : public HandshakeLink {
 public:
  RendezvousLink(const LinkEnd& end, int64_t expected_bytes, bool really_buffers, Group& wire)
      : HandshakeLink(end, expected_bytes, Seconds(really_buffers ? 60 : 0.01)),
        wire_(wire),
        peer_(end.peer),
        buffer_(really_buffers ? expected_bytes : 0) {}

 private:
  void Launch(Stream& stream, Tensor data) override {
    absl::StrAppend(&blocking_launches, sends() ? "send " : "receive ");
    static_cast<CpuStream&>(stream).Enqueue([this, data, probed = !BlocksDevice()] {
      const std::span<std::byte> bytes(data.data, data.bytes());
      if (sends() && bytes.size() == buffer_.size()) {
        for (; last_ != nullptr && !last_->Done(); std::this_thread::yield())
          ASSERT_FALSE(probed) << "a send found the buffer full";
        std::ranges::copy(bytes, buffer_.begin());
        last_ = wire_.Send(peer_, kTagData, buffer_);
        return;
      }
      const auto request =
          sends() ? wire_.Send(peer_, kTagData, bytes) : wire_.Receive(peer_, kTagData, bytes);
      while (!request->Done()) std::this_thread::sleep_for(microseconds(50));
    });
  }

  Group& wire_;
  int peer_;
  std::vector<std::byte> buffer_;
  std::unique_ptr<Request> last_;
};

// Like NCCL: a collective is enqueued at once, and occupies its stream until all members' are running.
class RendezvousCollectives final : public Collectives {
 public:
  RendezvousCollectives(const CollectiveEnd& end, Group& wire)
      : peers_(wire, Seconds(120)),
        staged_(ConnectStagedCollectives({peers_, device_, end.members}).value()) {}

  bool TryEnqueue(Stream& stream, CollectiveKind kind, std::span<const SharedTensor> tensors) override {
    absl::StrAppend(&blocking_launches, NameOf(kind), " ");
    static_cast<CpuStream&>(stream).Enqueue([this, kind, all = std::vector(tensors.begin(), tensors.end())] {
      peers_.PollUntil([&] { return staged_->TryEnqueue(copies_, kind, all); });
      copies_.Synchronize();
    });
    return true;
  }
  bool BlocksDevice() const override { return true; }

 private:
  Peers peers_;
  CpuDevice device_{1};
  std::unique_ptr<Collectives> staged_;
  CpuStream copies_;
};

Transport RendezvousTransport(int ranks, int64_t expected_bytes, bool really_buffers) {
  const auto wires = std::make_shared<std::vector<std::unique_ptr<Group>>>(CreateLocalGroups(ranks));
  return {[=](const LinkEnd& end) {
            return std::make_unique<RendezvousLink>(end, expected_bytes, really_buffers,
                                                    *(*wires)[end.peers.rank()]);
          },
          [=](const CollectiveEnd& end) {
            return std::make_unique<RendezvousCollectives>(end, *(*wires)[end.peers.rank()]);
          }};
}

// Threads share an address space, so a handle is the pointer itself.
Transport ThreadRingTransport() {
  return SharedRingTransport({sizeof(std::byte*),
                              [](std::byte* memory) { return PackValues<std::byte*>({&memory, 1}); },
                              [](const std::string& handle) {
                                return Memory(UnpackValues<std::byte*>(handle)[0], [](std::byte*) {});
                              }});
}

class StreamOrder : public testing::Test {
 protected:
  StreamOrder() {
    training_.spec.model.tied_embeddings = true;
    training_.spec.micro_batches = 9;
  }

  // The first difference from one rank on well-behaved streams.
  std::string DifferenceWith(int ranks, const ScheduleChoice& choice, const StreamFaults& faults,
                             bool rendezvous) {
    if (expected_.losses.empty()) expected_ = training_.Run();
    Training training = training_;
    training.spec.pp_size = ranks;
    training.spec.schedule = choice;
    training.open_device = [=](int rank) { return std::make_unique<FaultyDevice>(faults, rank); };
    const int64_t buffered_bytes = training.spec.link_buffers_messages ? training.spec.message_bytes() : 0;
    if (rendezvous)
      training.transport = RendezvousTransport(training.spec.grid().size(), buffered_bytes, really_buffers_);
    return FirstDifference(training.Run(), expected_);
  }

  void ExpectAllEqualOneRank(const StreamFaults& faults, bool rendezvous) {
    for (const std::string& schedule :
         {std::string("fthenb"), {"1f1b"}, {"eager1f1b"}, RegisterRandomSchedule(2, 1)}) {
      for (const bool overlap : {false, true}) {
        for (const int ranks : {2, 4}) {  // with two, both neighbours are one rank
          EXPECT_EQ(DifferenceWith(ranks, {schedule, overlap}, faults, rendezvous), "")
              << schedule << overlap << ranks;
        }
      }
    }
  }

  Training training_;
  TrainingRecord expected_;
  bool really_buffers_ = false;
};

TEST_F(StreamOrder, RandomDelaysChangeNoBitOverTheStagedLink) {
  ExpectAllEqualOneRank({.jitter = true}, false);
}

TEST_F(StreamOrder, RandomDelaysChangeNoBitOverASharedRing) {
  training_.transport = ThreadRingTransport();
  ExpectAllEqualOneRank({.jitter = true}, false);
  ExpectAllEqualOneRank({.one_queue = true}, false);
}

TEST_F(StreamOrder, RandomDelaysChangeNoBitOverABlockingLink) {
  ExpectAllEqualOneRank({.jitter = true}, true);
}

TEST_F(StreamOrder, BlockingTransfersFinishWhenAllStreamsShareOneQueue) {
  ExpectAllEqualOneRank({.jitter = true, .one_queue = true}, true);
}

class GridStreamOrder : public StreamOrder {
 protected:
  GridStreamOrder() {
    SetKeys(training_.spec.model, {{"intermediate_size", 12}});
    training_.spec.seq = 12;
    training_.spec.micro_batches = 4;
    training_.spec.dp_size = training_.spec.tp_size = 2;
  }

  void ExpectAllEqualOnePipelineRank(const StreamFaults& faults, bool rendezvous) {
    for (const ScheduleChoice& choice :
         {ScheduleChoice{"eager1f1b"}, {"1f1b", false}, {RegisterRandomSchedule(2, 1)}})
      EXPECT_EQ(DifferenceWith(3, choice, faults, rendezvous), "") << choice.name;
  }
};

TEST_F(GridStreamOrder, RandomDelaysChangeNoBitThroughTheHost) {
  ExpectAllEqualOnePipelineRank({.jitter = true}, false);
}

TEST_F(GridStreamOrder, BlockingCollectivesAndTransfersFinishOnOneQueueOrMany) {
  ExpectAllEqualOnePipelineRank({.jitter = true}, true);
  ExpectAllEqualOnePipelineRank({.jitter = true, .one_queue = true}, true);
}

// A hang needs two ranks to launch in opposite orders, which is too rare to wait for.
TEST_F(GridStreamOrder, AllRanksOfAStageLaunchInOneOrder) {
  std::mutex mutex;
  std::set<std::string> orders;
  training_.steps = 3;
  training_.before_step = [&](int step, Trainer& /*trainer*/) {
    const std::scoped_lock lock(mutex);
    if (const std::string order = std::exchange(blocking_launches, ""); step > 0 && !order.empty())
      orders.insert(order);
  };
  EXPECT_EQ(DifferenceWith(3, {}, {.jitter = true}, true), "");
  EXPECT_EQ(orders.size(), 3);
}

TEST_F(GridStreamOrder, NothingIsAllocatedAfterWarmUp) {
  training_.before_step = [&](int step, Trainer& /*trainer*/) {
    if (step == 0) FaultyDevice::created = 0;
    EXPECT_EQ(FaultyDevice::created, 0);
  };
  EXPECT_EQ(DifferenceWith(2, {}, {}, false), "");
}

TEST_F(GridStreamOrder, GradientsLargerThanAChunkAreSummedWhole) {
  training_.spec.model.vocabulary = 100'003;
  training_.spec.tp_size = training_.spec.micro_batches = training_.steps = 1;
  const TrainingRecord summed = training_.Run();
  std::swap(training_.spec.dp_size, training_.spec.micro_batches);
  const TrainingRecord expected = training_.Run();
  for (const auto& [name, values] : expected.first_gradients)
    EXPECT_LT(RelativeError(summed.first_gradients.at(name), values), 1e-6) << name;
}

TEST_F(StreamOrder, ABufferingLinkNeedsNoGlobalOrder) {
  training_.spec.link_buffers_messages = really_buffers_ = true;
  ExpectAllEqualOneRank({.jitter = true}, true);
  ExpectAllEqualOneRank({.one_queue = true}, true);
}

TEST_F(StreamOrder, ALinkThatDoesNotBufferAsExpectedIsFoundOut) {
  training_.spec.link_buffers_messages = true;
  ExpectAllEqualOneRank({.one_queue = true}, true);
}

TEST_F(StreamOrder, MessagesLargerThanTheStagingRingArriveWhole) {
  training_.spec.model.vocabulary = 20000;  // the tied gradient is 30 chunks
  training_.spec.micro_batches = 2;
  for (const Transport& transport : {StagedTransport(), ThreadRingTransport()}) {
    training_.transport = transport;
    EXPECT_EQ(DifferenceWith(3, {}, {.jitter = true}, false), "");
  }
}

// It races on purpose, so the sanitizer runs leave it out.
TEST_F(StreamOrder, DroppingOneEventWaitIsCaught) {
  training_.spec.model.tied_embeddings = false;
  training_.spec.micro_batches = training_.steps = 1;
  const microseconds slow(300'000);
  EXPECT_EQ(DifferenceWith(2, {}, {.copy_delay = slow}, false), "");
  EXPECT_NE(DifferenceWith(2, {}, {.copy_delay = slow, .drop_one_compute_wait = true}, false), "");
}

TEST_F(StreamOrder, NothingIsAllocatedOrConnectedAfterWarmUp) {
  std::atomic<int> checks = 0;
  training_.steps = 3;
  training_.before_step = [&](int step, Trainer& /*trainer*/) {
    if (step == 0) FaultyDevice::created = 0;
    EXPECT_EQ(FaultyDevice::created, 0);
    ++checks;
  };
  EXPECT_EQ(DifferenceWith(4, {}, {}, false), "");
  EXPECT_EQ(checks, 3 * (1 + 4));
}

}  // namespace
}  // namespace eagerpipe
