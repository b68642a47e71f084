#include "runtime/report/curves.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <vector>

namespace eagerpipe {
namespace {

// Whenever it is full, neighbouring points merge.
class Curve {
 public:
  void Add(int64_t step, double value) {
    const Point point{step, step, 1, value, value, value};
    if (!points_.empty() && points_.back().count < per_point_) return points_.back().Merge(point);
    if (points_.size() == kMostPoints) {
      for (size_t i = 0; i < kMostPoints / 2; ++i) {
        points_[i] = points_[2 * i];
        points_[i].Merge(points_[2 * i + 1]);
      }
      points_.resize(kMostPoints / 2);
      per_point_ *= 2;
    }
    points_.push_back(point);
  }

  nlohmann::ordered_json Json() const {
    auto json = nlohmann::ordered_json::array();
    for (const Point& point : points_)
      json.push_back({point.first, point.last, point.sum / static_cast<double>(point.count), point.lowest,
                      point.highest});
    return json;
  }

 private:
  static constexpr size_t kMostPoints = 1000;

  struct Point {
    int64_t first, last, count;
    double sum, lowest, highest;

    void Merge(const Point& next) {
      *this = {first,
               next.last,
               count + next.count,
               sum + next.sum,
               std::min(lowest, next.lowest),
               std::max(highest, next.highest)};
    }
  };

  std::vector<Point> points_;
  int64_t per_point_ = 1;
};

// At most twice `kKept` of the lines' loads, evenly spread, and the last.
class LoadSamples {
 public:
  void Add(int64_t step, const nlohmann::ordered_json& layers) {
    const auto is_counts = [](const nlohmann::ordered_json& counts) {
      return counts.is_array() && !counts.empty() &&
             std::all_of(counts.begin(), counts.end(), [](const auto& count) { return count.is_number(); });
    };
    if (!layers.is_object() || layers.empty() || !std::all_of(layers.begin(), layers.end(), is_counts))
      return;
    if (last_is_extra_) samples_.pop_back();
    samples_.push_back({{"step", step}, {"layers", layers}});
    last_is_extra_ = seen_++ % stride_ != 0;
    if (last_is_extra_ || samples_.size() <= 2 * kKept) return;
    for (size_t i = 1; i <= kKept; ++i) samples_[i] = std::move(samples_[2 * i]);
    samples_.resize(kKept + 1);
    stride_ *= 2;
  }

  const std::vector<nlohmann::ordered_json>& samples() const { return samples_; }

 private:
  static constexpr size_t kKept = 8;

  std::vector<nlohmann::ordered_json> samples_;
  int64_t seen_ = 0, stride_ = 1;
  bool last_is_extra_ = false;
};

}  // namespace

nlohmann::ordered_json ReadCurves(const std::filesystem::path& metrics) {
  constexpr std::array kKeys = {"loss",         "val_loss", "grad_norm",       "lr",
                                "tokens_per_s", "aux_loss", "expert_imbalance"};
  std::array<Curve, kKeys.size()> curves;
  LoadSamples loads;
  int64_t steps = 0, last_step = 0, skipped = 0;
  std::ifstream file(metrics, std::ios::binary);
  for (std::string line; std::getline(file, line);) {
    const auto json = nlohmann::ordered_json::parse(line, nullptr, /*allow_exceptions=*/false);
    const auto step = json.find("step");
    if (step == json.end() || !step->is_number_integer()) continue;
    ++steps;
    last_step = step->get<int64_t>();
    skipped += json.contains("skipped") ? 1 : 0;
    if (const auto load = json.find("expert_load"); load != json.end()) loads.Add(last_step, *load);
    for (size_t key = 0; key < kKeys.size(); ++key) {
      const auto add = [&](const std::string& name, int64_t at) {
        if (const auto value = json.find(name); value != json.end() && value->is_number())
          curves[key].Add(at, value->get<double>());
      };
      add(std::string("initial_") + kKeys[key], last_step - 1);
      add(kKeys[key], last_step);
    }
  }
  nlohmann::ordered_json json = {
      {"steps", steps}, {"last_step", last_step}, {"skipped", skipped}, {"expert_loads", loads.samples()}};
  for (size_t key = 0; key < kKeys.size(); ++key) json["series"][kKeys[key]] = curves[key].Json();
  return json;
}

}  // namespace eagerpipe
