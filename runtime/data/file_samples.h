#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "runtime/data/packing.h"
#include "runtime/data/token_file.h"

namespace eagerpipe {

// One sample's place in a `Batch`.
struct Sample {
  std::span<int32_t> tokens, targets, positions;
};

// A part of one file, cut into samples. Sample i of ordinary data is tokens i x seq to i x seq + seq.
// Conversations are packed whole: one of n tokens takes n - 1 places, as its last token is only a target.
class FileSamples {
 public:
  // How many pieces a split can deal out: conversations, or else samples.
  static int64_t CountUnits(const TokenFile& file, int seq);

  // Reads the length of each conversation among `units`; for other data it takes constant time.
  static absl::StatusOr<FileSamples> Create(const TokenFile& file, Range units, int seq);

  const TokenFile& file() const { return file_; }
  Range units() const { return units_; }
  const std::optional<Packing>& packing() const { return packing_; }
  int64_t size() const { return packing_ ? packing_->bins() : units_.size(); }

  // `out` comes blank: targets masked, and positions counting from 0.
  absl::Status Read(int64_t sample, int vocabulary, bool separate_documents, const Sample& out) const;

 private:
  // Inputs from the start of `tokens` and targets one later, from place `at` of `out` on.
  absl::Status ReadRun(Range tokens, int64_t at, int vocabulary, const Sample& out) const;

  TokenFile file_;
  Range units_;
  std::optional<Packing> packing_;
};

}  // namespace eagerpipe
