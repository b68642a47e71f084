#include "runtime/report/event_file.h"

#include <unistd.h>

#include <bit>
#include <boost/crc.hpp>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <numeric>
#include <protozero/pbf_writer.hpp>

#include "absl/time/clock.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// Field numbers in TensorBoard's event.proto, summary.proto and histogram.proto.
namespace event_field {
constexpr int kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7;
constexpr int kSessionStatus = 1, kStatusStart = 1;
constexpr int kValue = 1, kTag = 1, kSimpleValue = 2, kHistogram = 5;
constexpr int kMin = 1, kMax = 2, kCount = 3, kBucketLimit = 6, kBucket = 7;
}  // namespace event_field

template <typename Integer>
std::string LittleEndianBytes(Integer value) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string WithMaskedCrc(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc32c;
  crc32c.process_bytes(bytes.data(), bytes.size());
  return bytes + LittleEndianBytes<uint32_t>(std::rotr<uint32_t>(crc32c.checksum(), 15) + 0xA282EAD8U);
}

// `fill` adds the event's other fields.
template <typename Fill>
std::string EventRecord(double wall_time_s, Fill fill) {
  std::string payload;
  protozero::pbf_writer event(payload);
  event.add_double(event_field::kWallTime, wall_time_s);
  fill(event);
  return WithMaskedCrc(LittleEndianBytes<uint64_t>(payload.size())) + WithMaskedCrc(payload);
}

// `fill` adds what goes with the tag.
template <typename Fill>
std::string SummaryRecord(double wall_time_s, const std::string& tag, int64_t step, Fill fill) {
  return EventRecord(wall_time_s, [&](protozero::pbf_writer& event) {
    event.add_int64(event_field::kStep, step);
    protozero::pbf_writer summary(event, event_field::kSummary);
    protozero::pbf_writer value(summary, event_field::kValue);
    value.add_string(event_field::kTag, tag);
    fill(value);
  });
}

double WallTimeS() { return absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()); }

}  // namespace

std::string VersionRecord(double wall_time_s) {
  return EventRecord(wall_time_s,
                     [](auto& event) { event.add_string(event_field::kFileVersion, "brain.Event:2"); });
}

std::string ScalarRecord(double wall_time_s, const std::string& tag, int64_t step, double value) {
  return SummaryRecord(wall_time_s, tag, step, [&](auto& entry) {
    entry.add_float(event_field::kSimpleValue, static_cast<float>(value));
  });
}

absl::StatusOr<EventFile> EventFile::Create(const std::filesystem::path& folder, int64_t first_step) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return Invalid("cannot make %s: %s", folder.string(), error.message());
  EventFile events;
  // Readers take files in the order of their names, so the time goes down to microseconds.
  events.path_ = folder / absl::StrFormat("events.out.tfevents.%017.6f.%d", WallTimeS(), getpid());
  events.file_.open(events.path_, std::ios::binary);
  // TensorBoard takes a run's first start as no restart, so every file has one.
  events.file_ << VersionRecord(WallTimeS()) << EventRecord(WallTimeS(), [&](protozero::pbf_writer& event) {
    event.add_int64(event_field::kStep, first_step);
    protozero::pbf_writer(event, event_field::kSessionLog)
        .add_enum(event_field::kSessionStatus, event_field::kStatusStart);
  });
  EP_RETURN_IF_ERROR(events.Flush());
  return events;
}

void EventFile::AddScalar(const std::string& tag, int64_t step, double value) {
  file_ << ScalarRecord(WallTimeS(), tag, step, value);
}

void EventFile::AddHistogram(const std::string& tag, int64_t step, const Histogram& histogram) {
  const std::vector<double>& counts = histogram.counts;
  std::vector<double> right_edges;
  for (size_t bin = 1; bin <= counts.size(); ++bin)
    right_edges.push_back(std::lerp(histogram.low, histogram.high, static_cast<double>(bin) / counts.size()));
  file_ << SummaryRecord(WallTimeS(), tag, step, [&](protozero::pbf_writer& value) {
    protozero::pbf_writer bins(value, event_field::kHistogram);
    bins.add_double(event_field::kMin, histogram.low);
    bins.add_double(event_field::kMax, histogram.high);
    bins.add_double(event_field::kCount, std::reduce(counts.begin(), counts.end()));
    bins.add_packed_double(event_field::kBucketLimit, right_edges.begin(), right_edges.end());
    bins.add_packed_double(event_field::kBucket, counts.begin(), counts.end());
  });
}

absl::Status EventFile::Flush() {
  return file_.flush() ? absl::OkStatus()
                       : Invalid("cannot write %s: %s", path_.string(), std::strerror(errno));
}

}  // namespace eagerpipe
