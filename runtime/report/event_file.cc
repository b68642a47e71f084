#include "runtime/report/event_file.h"

#include <unistd.h>

#include <bit>
#include <boost/crc.hpp>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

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

template <typename Number>
std::string LittleEndianBytes(Number value) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Protobuf's wire format. A message is its fields, one after another, and a field starts with its number and
// its wire type.
namespace wire {

std::string Varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string Integer(int field, int64_t value) { return Varint(field << 3) + Varint(value); }
std::string Double(int field, double value) { return Varint(field << 3 | 1) + LittleEndianBytes(value); }
std::string Float(int field, float value) { return Varint(field << 3 | 5) + LittleEndianBytes(value); }

// A string, or a message inside another.
std::string Nested(int field, const std::string& bytes) {
  return Varint(field << 3 | 2) + Varint(bytes.size()) + bytes;
}

std::string PackedDoubles(int field, std::span<const double> values) {
  return Nested(field, {reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

}  // namespace wire

std::string WithMaskedCrc(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc32c;
  crc32c.process_bytes(bytes.data(), bytes.size());
  return bytes + LittleEndianBytes<uint32_t>(std::rotr<uint32_t>(crc32c.checksum(), 15) + 0xA282EAD8U);
}

std::string EventRecord(double wall_time_s, const std::string& other_fields) {
  const std::string payload = wire::Double(event_field::kWallTime, wall_time_s) + other_fields;
  return WithMaskedCrc(LittleEndianBytes<uint64_t>(payload.size())) + WithMaskedCrc(payload);
}

// `content` is the field that goes with the tag.
std::string SummaryRecord(double wall_time_s, const std::string& tag, int64_t step,
                          const std::string& content) {
  const std::string value = wire::Nested(event_field::kValue, wire::Nested(event_field::kTag, tag) + content);
  return EventRecord(wall_time_s,
                     wire::Integer(event_field::kStep, step) + wire::Nested(event_field::kSummary, value));
}

double WallTimeS() { return absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()); }

}  // namespace

std::string VersionRecord(double wall_time_s) {
  return EventRecord(wall_time_s, wire::Nested(event_field::kFileVersion, "brain.Event:2"));
}

std::string ScalarRecord(double wall_time_s, const std::string& tag, int64_t step, double value) {
  return SummaryRecord(wall_time_s, tag, step,
                       wire::Float(event_field::kSimpleValue, static_cast<float>(value)));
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
  const std::string start = wire::Integer(event_field::kSessionStatus, event_field::kStatusStart);
  events.file_ << VersionRecord(WallTimeS())
               << EventRecord(WallTimeS(), wire::Integer(event_field::kStep, first_step) +
                                               wire::Nested(event_field::kSessionLog, start));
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
  const std::string bins = wire::Double(event_field::kMin, histogram.low) +
                           wire::Double(event_field::kMax, histogram.high) +
                           wire::Double(event_field::kCount, std::reduce(counts.begin(), counts.end())) +
                           wire::PackedDoubles(event_field::kBucketLimit, right_edges) +
                           wire::PackedDoubles(event_field::kBucket, counts);
  file_ << SummaryRecord(WallTimeS(), tag, step, wire::Nested(event_field::kHistogram, bins));
}

absl::Status EventFile::Flush() {
  return file_.flush() ? absl::OkStatus()
                       : Invalid("cannot write %s: %s", path_.string(), std::strerror(errno));
}

}  // namespace eagerpipe
