#include "launch/console/timeline_drawing.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"

namespace eagerpipe {
namespace {

const char* ColourOf(JobKind kind) {
  switch (kind) {
    case JobKind::kForward:
      return "#3b78c3";
    case JobKind::kBackward:
      return "#7a5aa8";
    case JobKind::kInputGrad:
      return "#2a9d8f";
    case JobKind::kWeightGrad:
      break;
  }
  return "#c9822b";
}

double EndOf(const Timeline& timeline) {
  double end = 0;
  for (const std::vector<Span>& spans : timeline.jobs) end = std::max(end, spans.back().end);
  return end > 0 ? end : 1;
}

}  // namespace

std::string TimelineText(const Plan& plan, const Timeline& timeline) {
  constexpr int kColumns = 96;
  const double slice = EndOf(timeline) / kColumns;
  std::string text;
  for (size_t rank = 0; rank < plan.ranks.size(); ++rank) {
    const std::vector<Span>& spans = timeline.jobs[rank];
    absl::StrAppendFormat(&text, "%4d  ", rank);
    for (int column = 0; column < kColumns; ++column) {
      const double time = (column + 0.5) * slice;
      const auto span = std::ranges::upper_bound(spans, time, {}, &Span::end);
      if (span == spans.end() || span->start > time) {
        text += '.';
        continue;
      }
      const Job& job = plan.ranks[rank].jobs[span - spans.begin()].job;
      const auto letter = static_cast<char>(job.kind);
      text += job.unit() % 2 == 0 ? letter : absl::ascii_tolower(letter);
    }
    text += '\n';
  }
  return text;
}

std::string TimelineSvg(const Plan& plan, const Timeline& timeline) {
  constexpr int kLeft = 64, kWidth = 1200, kRow = 30, kLegend = 34;
  const int ranks = static_cast<int>(plan.ranks.size());
  const double scale = kWidth / EndOf(timeline);
  std::string svg = absl::StrFormat(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="12">)"
      "\n"
      R"(<rect width="100%%" height="100%%" fill="white"/>)"
      "\n",
      kLeft + kWidth + 8, ranks * kRow + kLegend);
  for (int rank = 0; rank < ranks; ++rank) {
    const int top = rank * kRow + 4;
    absl::StrAppendFormat(&svg,
                          R"(<text x="4" y="%d">rank %d</text>)"
                          "\n",
                          top + 17, rank);
    for (size_t position = 0; position < plan.ranks[rank].jobs.size(); ++position) {
      const Job& job = plan.ranks[rank].jobs[position].job;
      const Span& span = timeline.jobs[rank][position];
      const double left = kLeft + span.start * scale, width = (span.end - span.start) * scale;
      const bool is_later_stage = job.stage >= ranks;
      absl::StrAppendFormat(
          &svg,
          R"(<rect x="%.2f" y="%d" width="%.2f" height="%d" fill="%s" fill-opacity="%s"><title>%s: %g to %g</title></rect>)"
          "\n",
          left, top, std::max(width - 0.7, 0.8 * width), kRow - 4, ColourOf(job.kind),
          is_later_stage ? "0.7" : "1", ToString(job), span.start, span.end);
      if (width < 14) continue;
      absl::StrAppendFormat(
          &svg,
          R"(<text x="%.2f" y="%d" fill="white" text-anchor="middle" pointer-events="none">%d</text>)"
          "\n",
          left + width / 2, top + 17, job.micro_batch);
    }
  }
  int left = kLeft;
  for (const auto& [kind, name] : {std::pair(JobKind::kForward, "F: forward"),
                                   {JobKind::kBackward, "B: backward"},
                                   {JobKind::kInputGrad, "I: input gradient"},
                                   {JobKind::kWeightGrad, "W: weight gradient"}}) {
    absl::StrAppendFormat(&svg,
                          R"(<text x="%d" y="%d" fill="%s" font-weight="bold">%s</text>)"
                          "\n",
                          std::exchange(left, left + 150), ranks * kRow + 24, ColourOf(kind), name);
  }
  return svg + absl::StrFormat(
                   R"(<text x="%d" y="%d" text-anchor="end">simulated: makespan %.4g, bubble %.1f%%</text>)"
                   "\n</svg>\n",
                   kLeft + kWidth, ranks * kRow + 24, timeline.makespan, 100 * timeline.bubble);
}

}  // namespace eagerpipe
