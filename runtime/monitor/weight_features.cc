#include "runtime/monitor/weight_features.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/base/status.h"
#include "runtime/monitor/lanczos.h"
#include "runtime/monitor/sampler.h"

namespace eagerpipe::monitor {
namespace {

// A shard's regions lie one under the other, so those of one matrix make one tensor.
Tensor ShardOfMatrix(const Parameter& parameter, const Region& matrix) {
  const std::vector<LocalRegion> pieces = PiecesOf(matrix, parameter.shard_regions);
  int64_t rows = 0;
  for (const LocalRegion& piece : pieces) rows += piece.region.rows;
  return parameter.weight.Rows(pieces.empty() ? 0 : pieces[0].offset / parameter.weight.cols, rows);
}

// The mean cosine between different rows: that of all pairs follows from the sum of the unit vectors.
double MeanCosine(std::span<const float> matrix, int64_t cols) {
  const int64_t rows = std::ssize(matrix) / cols;
  if (rows < 2) return 0;
  std::vector<double> sum(cols), unit(cols);
  double with_themselves = 0;
  for (int64_t row = 0; row < rows; ++row) {
    std::ranges::copy(matrix.subspan(row * cols, cols), unit.begin());
    with_themselves += Normalize(unit) == 0 ? 0 : 1;
    std::ranges::transform(sum, unit, sum.begin(), std::plus());
  }
  return (std::inner_product(sum.begin(), sum.end(), sum.begin(), 0.0) - with_themselves) /
         static_cast<double>(rows * (rows - 1));
}

}  // namespace

absl::StatusOr<WeightFeatures> WeightFeatures::Create(const Catalogue& catalogue, const Grid& grid,
                                                      const Staging& staging, Trainer& trainer,
                                                      Device& device, Peers& peers) {
  constexpr int64_t kFloatsOfABatch = 1 << 19;
  WeightFeatures features(catalogue, grid, trainer, peers);
  const Parameters& parameters = trainer.parameters();
  for (const Parameter& parameter : parameters.held()) features.AddFeaturesOf(parameter, staging);
  // Between steps, only a tied weight's owner has its current values.
  if (parameters.aliased() != nullptr) features.AddFeaturesOf(parameters.alias(), staging);

  int64_t all = 2, largest = 0;  // the warm-up takes two
  for (const WeightFeature& matrix : features.held_) {
    all += features.FloatsFor(matrix);
    largest = std::max(largest, features.FloatsFor(matrix));
  }
  Tensor& floats = features.device_;
  features.host_ = floats = {nullptr, DType::kF32, std::max(largest, std::min(all, kFloatsOfABatch)), 1};
  EP_ASSIGN_OR_RETURN(features.device_memory_, device.Allocate(floats.bytes(), MemoryKind::kDevice));
  EP_ASSIGN_OR_RETURN(features.host_memory_, device.Allocate(floats.bytes(), MemoryKind::kPinnedHost));
  floats.data = features.device_memory_.get();
  features.host_.data = features.host_memory_.get();

  trainer.stream().Zero(floats);
  trainer.ops().MatVecs({{.y = floats.Rows(1, 1), .matrix = floats.Rows(0, 1), .x = floats.Rows(0, 1)}});
  trainer.stream().Synchronize();
  return features;
}

WeightFeatures::WeightFeatures(const Catalogue& catalogue, const Grid& grid, Trainer& trainer, Peers& peers)
    : catalogue_(&catalogue),
      grid_(grid),
      place_(grid.PlaceOf(peers.rank())),
      trainer_(&trainer),
      peers_(&peers) {}

void WeightFeatures::AddFeaturesOf(const Parameter& parameter, const Staging& staging) {
  const int pipeline_rank = staging.stage_rank[StageOfLayer(staging.cuts, parameter.spec->layer)];
  const Members holders = grid_.StageGroupOf(grid_.PipelineOf(peers_->rank()).RankAt(pipeline_rank));
  const bool is_duplicate = trainer_->parameters().IsDuplicate(parameter);
  for (const Feature& feature : catalogue_->FeaturesOfWeight(parameter.index)) {
    const Tensor shard = ShardOfMatrix(parameter, catalogue_->subjects()[feature.subject].region);
    held_.push_back({feature, &parameter, holders, is_duplicate ? shard.Rows(0, 0) : shard});
  }
}

// By the whole matrix, so that tensor-parallel ranks make the same batches.
int64_t WeightFeatures::FloatsFor(const WeightFeature& matrix) const {
  const Region& whole = catalogue_->subjects()[matrix.feature.subject].region;
  return whole.rows + whole.cols;
}

std::vector<WeightFeature> WeightFeatures::Measure(const Selection& selection, const std::string& when) {
  if (!selection.config().Has(Kind::kLinear) && !selection.config().Has(Kind::kRouterWeight)) return {};
  trainer_->GatherLoadedWeights(when);
  std::vector<WeightFeature> matrices, routers;
  int turn = 0;
  for (const WeightFeature& held : held_) {
    if (selection.Has(held.feature.kind, held.feature.subject) && selection.HasAnyOf(held.holders) &&
        turn++ % place_.dp.count == place_.dp.index)
      (held.feature.kind == Kind::kLinear ? matrices : routers).push_back(held);
  }
  for (auto begin = matrices.begin(), end = begin; begin != matrices.end(); begin = end) {
    for (int64_t room = device_.rows; end != matrices.end() && FloatsFor(*end) <= room; ++end)
      room -= FloatsFor(*end);
    MeasureSpectralNorms({begin, end}, when);
  }
  for (WeightFeature& router : routers) {
    if (router.part.empty()) continue;
    router.value = MeanCosine(trainer_->host_copier().Download(router.part), router.part.cols);
    matrices.push_back(router);
  }
  return matrices;
}

// Lanczos on W'W, or on WW' if W is sharded by columns: either way, the sum of the shards' own such products.
void WeightFeatures::MeasureSpectralNorms(std::span<WeightFeature> matrices, const std::string& when) {
  std::vector<Lanczos> iterations;
  std::vector<MatVecTask> there, back;
  int64_t front = 0, rear = device_.rows;  // the iterations' vectors come first, and those in between last
  for (const WeightFeature& matrix : matrices) {
    const Tensor& part = matrix.part;
    const bool by_columns = matrix.parameter->spec->shard_dim == ShardDim::kColumns;
    const auto [outer, inner] =
        by_columns ? std::pair(part.rows, part.cols) : std::pair(part.cols, part.rows);
    rear -= inner;
    const Tensor vector = device_.Rows(front, outer), between = device_.Rows(rear, inner);
    front += outer;
    there.push_back({between, part, vector, by_columns});
    back.push_back({vector, part, between, !by_columns});
    iterations.emplace_back(outer);
  }

  Stream& stream = trainer_->stream();
  std::vector<double> products(front);
  for (int step = 0; step < Lanczos::kSteps; ++step) {
    auto* staged = host_.As<float>();
    for (const Lanczos& iteration : iterations) staged = std::ranges::copy(iteration.vector(), staged).out;
    stream.Copy(device_.Rows(0, front), host_.Rows(0, front));
    trainer_->ops().MatVecs(there);
    trainer_->ops().MatVecs(back);
    stream.Copy(host_.Rows(0, front), device_.Rows(0, front));
    peers_->Await(when + ", waiting for its device", [&] { return stream.Idle(); });
    std::copy_n(host_.As<float>(), front, products.begin());
    if (place_.tp.count > 1) peers_->Sum(products, grid_.TpGroupOf(peers_->rank()), when);
    std::span<const double> rest = products;
    for (Lanczos& iteration : iterations) {
      iteration.Step(rest.first(iteration.vector().size()));
      rest = rest.subspan(iteration.vector().size());
    }
  }
  // The last rank has rows of any sharded matrix, and the first speaks for the others.
  for (size_t i = 0; i < matrices.size(); ++i) {
    const bool is_sharded = matrices[i].parameter->spec->shard_dim != ShardDim::kReplicated;
    if (place_.tp.index == (is_sharded ? place_.tp.count - 1 : 0))
      matrices[i].value = std::sqrt(iterations[i].LargestEigenvalue());
  }
}

}  // namespace eagerpipe::monitor
