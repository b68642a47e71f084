#include "models/params/parameters.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

namespace eagerpipe {
namespace {

Tensor AllocateLike(Arena& arena, DType dtype, const Tensor& shape) {
  return arena.Allocate(dtype, shape.rows, shape.cols);
}

// The regions of `shard` that fall to a data-parallel rank.
std::vector<LocalRegion> RegionsOf(const TpShard& shard, Share dp) {
  const int64_t rows = CeilDiv(shard.rows, dp.count);
  const Region mine{dp.index * rows, rows, 0, shard.cols};
  std::vector<LocalRegion> own_regions;
  int64_t start = 0;
  for (const Region& region : shard.regions) {
    const Region both = Overlap(mine, {start, region.rows, 0, shard.cols});
    if (both.size() > 0) {
      own_regions.push_back(
          {{region.first_row + both.first_row - start, both.rows, region.first_col, region.cols},
           mine.IndexOf(both.first_row, 0)});
    }
    start += region.rows;
  }
  return own_regions;
}

}  // namespace

uint64_t SeedOf(const ParameterSpec& spec, uint64_t run_seed) {
  return XXH64(spec.name.data(), spec.name.size(), run_seed);
}

Numbering NumberingOf(const ParameterSpec& spec, const Region& region) {
  const Region whole = WholeOf(spec);
  return {whole.IndexOf(region.first_row, region.first_col), whole.cols - region.cols};
}

Parameters::Parameters(const std::vector<ParameterSpec>& table, const std::function<bool(int)>& holds_layer,
                       Share tp, Share dp, bool updates)
    : tp_(tp), dp_(dp) {
  for (int index = 0; index < std::ssize(table); ++index) {
    const ParameterSpec& spec = table[index];
    const ParameterSpec& source = table[spec.alias_of.value_or(index)];
    const bool is_used = holds_layer(spec.layer), holds_source = holds_layer(source.layer);
    if (!is_used && !(holds_source && spec.trains)) continue;
    const bool is_alias = spec.alias_of && (spec.trains || holds_source);
    if (is_alias) computes_with_alias_ = is_used;
    Parameter& parameter = is_alias ? alias_ : held_.emplace_back();
    parameter = {&spec, &source, updates && spec.trains && !spec.is_router_bias, index, TpShardOf(spec, tp)};
    parameter.own_regions = RegionsOf(parameter.shard, parameter.is_updated ? dp : Share());
    parameter.shard_regions = RegionsOf(parameter.shard, Share());
  }
  updated_count_ =
      std::stable_partition(held_.begin(), held_.end(), std::mem_fn(&Parameter::is_updated)) - held_.begin();
}

void Parameters::AllocateWeights(Arena& arena, DType dtype, bool fp8) {
  std::vector<Parameter*> quantized;
  const auto allocate = [&](Parameter& parameter, bool is_used_here) {
    const ParameterSpec& spec = *parameter.spec;
    const TpShard& shard = parameter.shard;
    const Share dp = parameter.is_updated ? dp_ : Share();
    const int64_t rows = RoundUp(shard.rows, dp.count);
    const auto unpadded = [&](Tensor padded) {
      return spec.is_vector ? Tensor{padded.data, padded.dtype, 1, shard.rows} : padded.Rows(0, shard.rows);
    };
    if (parameter.padded_weight.empty())
      parameter.padded_weight = arena.Allocate(spec.is_router_bias ? DType::kF32 : dtype, rows, shard.cols);
    parameter.operand = parameter.weight = unpadded(parameter.padded_weight);
    parameter.own.weight = parameter.padded_weight.Part(dp);
    if (parameter.is_updated) {
      parameter.padded_grad = arena.Allocate(DType::kF32, rows, shard.cols);
      parameter.grad = unpadded(parameter.padded_grad);
      parameter.own.grad = parameter.padded_grad.Part(dp);
    }
    if (fp8 && is_used_here && spec.is_matmul_weight) quantized.push_back(&parameter);
  };
  for (Parameter& parameter : held_) allocate(parameter, true);
  if (const Parameter* source = aliased()) alias_.padded_weight = source->padded_weight;
  if (alias_.spec != nullptr) allocate(alias_, computes_with_alias_);

  fp8_scales_ = arena.Allocate(DType::kF32, std::ssize(quantized), sizeof(LinearScales) / sizeof(float));
  for (int64_t row = 0; row < fp8_scales_.rows; ++row) {
    Parameter& parameter = *quantized[row];
    parameter.scales = fp8_scales_.Rows(row, 1);
    parameter.operand.format = Fp8Format::kE4M3;
    parameter.operand.by_rows = AllocateLike(arena, DType::kU8, parameter.weight).As<uint8_t>();
    parameter.operand.by_columns = AllocateLike(arena, DType::kU8, parameter.weight).As<uint8_t>();
    parameter.operand.column_stride = parameter.weight.rows;
    parameter.operand.scale = parameter.scales.As<Fp8Scale>();  // the weight's comes first
  }
}

void Parameters::AllocateMasters(Arena& arena) {
  for (Parameter& parameter : held_) {
    OwnPart& own = parameter.own;
    const bool needs_copy = parameter.is_updated && own.weight.dtype != DType::kF32;
    own.master = needs_copy ? AllocateLike(arena, DType::kF32, own.weight) : own.weight;
  }
}

void Parameters::Randomize(Ops& ops, uint64_t seed) {
  for (const Parameter& parameter : held_) {
    const ParameterSpec& spec = *parameter.source;
    for (const LocalRegion& local : parameter.own_regions) {
      ops.FillNormal(local.In(parameter.own.master), SeedOf(spec, seed), spec.init_mean, spec.init_stddev,
                     NumberingOf(spec, local.region));
    }
  }
}

void Parameters::PublishMasters(Ops& ops) {
  for (const Parameter& parameter : held_) {
    if (parameter.own.weight.data != parameter.own.master.data)
      ops.Convert(parameter.own.weight, parameter.own.master);
  }
}

void Parameters::UpdateFp8(Ops& ops, bool keep, float loss_scale) {
  if (fp8_scales_.empty()) return;
  ops.UpdateScales(fp8_scales_, keep, loss_scale);
  if (keep) QuantizeWeights(ops);
}

void Parameters::QuantizeWeights(Ops& ops) {
  for (const Parameter& parameter : held_) ops.Quantize(parameter.operand);
}

const Parameter* Parameters::aliased() const {
  if (alias_.spec == nullptr) return nullptr;
  const auto found = std::ranges::find(held_, alias_.spec->alias_of, &Parameter::index);
  return found != held_.end() ? &*found : nullptr;
}

const Parameter& Parameters::Get(int layer, std::string_view role) const {
  const auto is_it = [&](const Parameter& parameter) {
    return parameter.spec != nullptr && parameter.spec->layer == layer && parameter.spec->role == role;
  };
  if (is_it(alias_)) return alias_;
  const auto found = std::ranges::find_if(held_, is_it);
  static const Parameter absent;
  return found != held_.end() ? *found : absent;
}

}  // namespace eagerpipe
