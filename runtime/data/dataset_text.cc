// What a `Dataset` says of itself: its fingerprint for checkpoints, and its lines in the start-up table.
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "runtime/data/dataset.h"

namespace eagerpipe {
namespace {

constexpr char kNextTableLine[] = "\n          ";

// Calls `visit` for `runs` runs of up to `length` indices, spread from the first of `count` to the last.
template <typename Visit>
void VisitSpread(int64_t count, int64_t runs, int64_t length, Visit visit) {
  length = std::min(length, count);
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t first = (count - length) * run / (runs - 1);
    for (int64_t i = first; i < first + length; ++i) visit(i);
  }
}

// Ids are hashed, not bytes, so that a file converted to another format keeps its hash.
int64_t MarkedId(const TokenFile& file, int64_t position) {
  return file.IsTarget(position) ? file.IdAt(position) : ~file.IdAt(position);
}

uint64_t HashContent(const TokenFile& file, bool with_documents, int64_t runs, uint64_t seed) {
  constexpr int64_t kRunLength = 1024;
  std::vector<int64_t> values = {file.size()};
  VisitSpread(file.size(), runs, kRunLength, [&](int64_t i) { values.push_back(MarkedId(file, i)); });
  VisitSpread(with_documents ? file.documents() : 0, runs, kRunLength / 8,
              [&](int64_t i) { values.push_back(file.Document(i).value_or(Range()).end); });
  return XXH64(values.data(), values.size() * sizeof(int64_t), seed);
}

uint64_t HashAllTokens(const TokenFile& file, uint64_t hash) {
  constexpr int64_t kPiece = 1 << 12;
  std::vector<int64_t> ids;
  for (int64_t first = 0; first < file.size(); first += kPiece) {
    ids.resize(std::min(kPiece, file.size() - first));
    for (int64_t i = 0; i < std::ssize(ids); ++i) ids[i] = MarkedId(file, first + i);
    hash = XXH3_64bits_withSeed(ids.data(), ids.size() * sizeof(int64_t), hash);
  }
  return hash;
}

// A word of the fingerprint, after a space, or nothing.
std::string WholeContent(const std::vector<TokenFile>& files) {
  constexpr int64_t kMostTokensRead = 1 << 24;
  int64_t tokens = 0;
  for (const TokenFile& file : files) tokens += file.size();
  const bool is_small = tokens <= kMostTokensRead;
  uint64_t hash = 0;
  for (const TokenFile& file : files) {
    const std::string recorded = file.record() ? file.record()->content_hash : "";
    if (!is_small && recorded.empty()) return "";
    hash = is_small ? HashAllTokens(file, hash) : XXH64(recorded.data(), recorded.size(), hash);
  }
  return absl::StrFormat(" %s=%016x", kWholeContentKeys[is_small ? 0 : 1], hash);
}

std::string DescribeFormats(const std::vector<FileSamples>& parts) {
  constexpr std::array kNames = {"", "text", "Megatron", "llm.c", "nanoGPT"};
  std::set<std::string> names;
  for (const FileSamples& part : parts) {
    names.insert(part.file().is_chat() ? "chat" : kNames[static_cast<int>(part.file().format())]);
  }
  return absl::StrJoin(names, " and ") +
         (parts.size() > 1 ? absl::StrFormat(", %d files", parts.size()) : "");
}

std::string DescribePacking(const std::vector<FileSamples>& parts, int seq) {
  int64_t conversations = 0, too_long = 0, filled = 0, places = 0;
  for (const FileSamples& part : parts) {
    if (!part.packing()) continue;
    conversations += part.units().size();
    too_long += part.packing()->too_large();
    filled += part.packing()->packed_size();
    places += part.size() * seq;
  }
  if (conversations == 0) return "";
  return absl::StrFormat(
      "%s%d conversations fill their samples to %.1f%%; %d too long for --seq-length %d left out",
      kNextTableLine, conversations - too_long,
      100.0 * static_cast<double>(filled) / static_cast<double>(std::max<int64_t>(places, 1)), too_long, seq);
}

}  // namespace

std::string Dataset::TakeFingerprint() const {
  if (sources_.empty()) {
    return absl::StrFormat("content=random vocabulary=%d seq=%d seed=%d", options_.vocabulary, options_.seq,
                           options_.seed);
  }
  // Each run costs a read from the disk, so many files get fewer: at the least, their two ends.
  const int64_t runs = std::clamp<int64_t>(256 / std::ssize(files_), 2, 16);
  uint64_t content = 0;
  std::vector<int64_t> tokens;
  std::vector<std::string> weights;
  for (const Source& source : sources_) {
    weights.push_back(absl::StrFormat("%.12g", blend_.Share(static_cast<int>(tokens.size()))));
    tokens.push_back(0);
    for (const FileSamples& part : source.parts) {
      content = HashContent(part.file(), separates_documents_ || part.file().is_chat(), runs, content);
      tokens.back() += part.file().size();
    }
  }
  const Split split = options_.split.value_or(Split());
  return absl::StrFormat(
      "content=%016x files=%d tokens=%s weights=%s split=%.12g,%.12g,%.12g seq=%d reset-attention-mask=%s "
      "shuffle=%s seed=%s%s",
      content, files_.size(), absl::StrJoin(tokens, ","), absl::StrJoin(weights, ","),
      1 - split.validation - split.test, split.validation, split.test, options_.seq,
      separates_documents_ ? "true" : "false", options_.shuffle ? "true" : "false",
      options_.shuffle ? absl::StrCat(options_.seed) : "unused", WholeContent(files_));
}

std::string Dataset::Describe() const {
  if (sources_.empty()) return name();
  const std::string epoch = absl::StrFormat(
      "%d samples%s%s%s", samples_per_epoch_, options_.for_validation ? "" : " an epoch",
      options_.shuffle ? ", shuffled" : "", separates_documents_ ? ", documents kept apart" : "");
  const bool is_blend = sources_.size() > 1;
  std::string text = is_blend ? "a blend: " + epoch : "";
  for (int i = 0; i < std::ssize(sources_); ++i) {
    const Source& source = sources_[i];
    std::string amount = epoch;
    if (is_blend && options_.whole_sources) {
      text += kNextTableLine;
      amount = absl::StrFormat("all its %d samples", source.size());
    } else if (is_blend) {
      absl::StrAppendFormat(&text, "%s%.3g%% ", kNextTableLine, 100 * blend_.Share(i));
      const double passes =
          static_cast<double>(blend_.Taken(i, samples_per_epoch_)) / static_cast<double>(source.size());
      amount = absl::StrFormat("%.3g passes over its %d samples", passes, source.size());
    }
    absl::StrAppend(&text, options_.sources[i].name, " (", DescribeFormats(source.parts), "): ", amount,
                    DescribePacking(source.parts, options_.seq));
  }
  return text;
}

}  // namespace eagerpipe
