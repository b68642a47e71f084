#include "runtime/engine/expert_load.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

int64_t TotalOf(const LayerLoad& load) {
  return std::accumulate(load.counts.begin(), load.counts.end(), int64_t{0});
}

}  // namespace

double LayerLoad::Imbalance() const {
  return static_cast<double>(std::ranges::max(counts) * std::ssize(counts)) /
         static_cast<double>(std::max<int64_t>(TotalOf(*this), 1));
}

ExpertLoadLayout::ExpertLoadLayout(const ModelConfig& model) : first_{0} {
  for (int layer = 0; layer < model.layers(); ++layer) {
    const std::optional<RouterShape> router = RouterOf(model, layer);
    first_.push_back(first_.back() + (router ? router->experts + 1 : 0));
  }
}

std::vector<Tensor> ExpertLoadLayout::ByLayer(Tensor column) const {
  std::vector<Tensor> loads;
  for (size_t layer = 0; layer + 1 < first_.size(); ++layer)
    loads.push_back(column.Rows(first_[layer], first_[layer + 1] - first_[layer]));
  return loads;
}

std::vector<LayerLoad> ExpertLoadLayout::Read(std::span<const double> column) const {
  std::vector<LayerLoad> loads;
  for (int layer = 0; layer + 1 < std::ssize(first_); ++layer) {
    const std::span<const double> values = column.subspan(first_[layer], first_[layer + 1] - first_[layer]);
    if (!values.empty()) loads.push_back({layer, {values.begin(), values.end() - 1}, values.back()});
  }
  return loads;
}

absl::StatusOr<RouterBiases> RouterBiases::Create(Device& device, const Parameters& parameters, double rate) {
  RouterBiases result;
  result.rate_ = static_cast<float>(rate);
  int64_t values = 0;
  for (const Parameter& parameter : parameters.held()) {
    if (rate == 0 || !parameter.spec->is_router_bias || !parameter.spec->trains) continue;
    result.biases_.push_back(&parameter);
    values += parameter.weight.size();
  }
  if (values == 0) return result;
  EP_ASSIGN_OR_RETURN(result.memory_, device.Allocate(values * SizeOf(DType::kF32), MemoryKind::kPinnedHost));
  result.changes_ = {result.memory_.get(), DType::kF32, values, 1};
  return result;
}

void RouterBiases::Update(const std::vector<LayerLoad>& loads, Tensor scratch, Stream& stream,
                          Ops& ops) const {
  int64_t first = 0;
  for (const Parameter* bias : biases_) {
    const LayerLoad& load = *std::ranges::find(loads, bias->spec->layer, &LayerLoad::layer);
    const int64_t experts = std::ssize(load.counts), total = TotalOf(load);
    const Tensor on_host = changes_.Rows(std::exchange(first, first + experts), experts);
    std::ranges::transform(load.counts, on_host.As<float>(), [&](int64_t count) {
      return count * experts == total ? 0 : count * experts < total ? rate_ : -rate_;
    });
    const Tensor on_device{scratch.data, DType::kF32, 1, experts};
    stream.Copy(on_device, on_host);
    ops.Add(bias->weight, on_device);
  }
}

}  // namespace eagerpipe
