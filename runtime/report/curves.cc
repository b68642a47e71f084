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

}  // namespace

nlohmann::ordered_json ReadCurves(const std::filesystem::path& metrics) {
  constexpr std::array kKeys = {"loss", "val_loss", "grad_norm", "lr", "tokens_per_s"};
  std::array<Curve, kKeys.size()> curves;
  int64_t steps = 0, last_step = 0, skipped = 0;
  std::ifstream file(metrics, std::ios::binary);
  for (std::string line; std::getline(file, line);) {
    const auto json = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    const auto step = json.find("step");
    if (step == json.end() || !step->is_number_integer()) continue;
    ++steps;
    last_step = step->get<int64_t>();
    skipped += json.contains("skipped") ? 1 : 0;
    for (size_t key = 0; key < kKeys.size(); ++key) {
      const auto add = [&](const std::string& name, int64_t at) {
        if (const auto value = json.find(name); value != json.end() && value->is_number())
          curves[key].Add(at, value->get<double>());
      };
      add(std::string("initial_") + kKeys[key], last_step - 1);
      add(kKeys[key], last_step);
    }
  }
  nlohmann::ordered_json json = {{"steps", steps}, {"last_step", last_step}, {"skipped", skipped}};
  for (size_t key = 0; key < kKeys.size(); ++key) json["series"][kKeys[key]] = curves[key].Json();
  return json;
}

}  // namespace eagerpipe
