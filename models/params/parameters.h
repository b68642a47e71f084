#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/device/arena.h"
#include "kernels/ops.h"
#include "models/params/parameter_spec.h"
#include "models/params/sharding.h"

namespace eagerpipe {

// A region of a parameter, and where it lies in one of this rank's tensors.
struct LocalRegion {
  Region region;
  int64_t offset = 0;  // in elements

  Tensor In(Tensor own) const {
    return {own.Flat().Rows(offset, 0).data, own.dtype, region.rows, region.cols};
  }
};

// The rows of a shard that one data-parallel rank updates: the optimizer is distributed, as in ZeRO-1. Of a
// parameter that is not updated, it is the whole shard.
struct OwnPart {
  Tensor weight;  // in the run's type
  Tensor master;  // FP32, or `weight` itself if that is FP32 or is not updated
  Tensor grad;    // FP32; absent if it is not updated
};

struct Parameter {
  const ParameterSpec* spec = nullptr;
  const ParameterSpec* source = nullptr;  // of its values: `spec`, or what that is an alias of
  bool is_updated = false;                // by the optimizer
  int index = 0;                          // in the table
  TpShard shard;                          // what this tensor-parallel rank holds
  Tensor weight, grad;                    // of that shard
  // The same with more rows of zeros, so that the data-parallel ranks can take equal parts.
  Tensor padded_weight, padded_grad;
  OwnPart own;                             // an alias has no master
  std::vector<LocalRegion> own_regions;    // what `own` holds, zeros aside
  std::vector<LocalRegion> shard_regions;  // likewise, what `weight` and `grad` hold
  Operand operand;                         // `weight`, as matmuls read it
  Tensor scales;                           // one `LinearScales`, if they read it in FP8
};

// Of a parameter's random values.
uint64_t SeedOf(const ParameterSpec& spec, uint64_t run_seed);
Numbering NumberingOf(const ParameterSpec& spec, const Region& region);

// The parameters of one rank's layers. The rank that owns a tied weight also has its alias, whose gradient is
// where the head's gradient arrives. If that weight is frozen, a head on another rank just holds a copy.
class Parameters {
 public:
  // `table` outlives this, and has at most one alias. Tensors are absent until they are allocated. Without
  // `updates`, the run only evaluates, so that no parameter has a gradient.
  Parameters(const std::vector<ParameterSpec>& table, const std::function<bool(int layer)>& holds_layer,
             Share tp, Share dp, bool updates);

  void AllocateWeights(Arena& arena, DType dtype, bool fp8);  // working weights and gradients
  void AllocateMasters(Arena& arena);

  // Normally distributed master weights, which depend on the seed, a parameter's name and an element's index
  // alone.
  void Randomize(Ops& ops, uint64_t seed);

  // Rounds the master weights into this rank's part of the working ones.
  void PublishMasters(Ops& ops);

  // Moves the FP8 scales on to the next step, and quantises the weights with them. Without `keep` it only
  // forgets what the last pass met. An alias is left to its layer, since its weight may not have arrived.
  // `loss_scale` is that pass's, or without `keep` the next one's.
  void UpdateFp8(Ops& ops, bool keep, float loss_scale);
  void QuantizeWeights(Ops& ops);
  Tensor fp8_scales() const { return fp8_scales_; }

  // Its tensors are absent if the layer has no such parameter.
  const Parameter& Get(int layer, std::string_view role) const;

  // What this rank updates, in table order; and those, followed by the others that it loads.
  std::span<const Parameter> owned() const { return std::span(held_).first(updated_count_); }
  const std::vector<Parameter>& held() const { return held_; }

  // `spec` is null unless this rank holds the alias's layer, or the parameter that it is an alias of.
  const Parameter& alias() const { return alias_; }
  // That parameter, or null if this rank does not hold it.
  const Parameter* aliased() const;

  // Whether another rank of the stage holds the same values, and is the one to count and save them.
  bool IsDuplicate(const Parameter& parameter) const {
    return (parameter.spec->shard_dim == ShardDim::kReplicated && tp_.index > 0) ||
           (parameter.spec->is_router_bias && dp_.index > 0);
  }

 private:
  std::vector<Parameter> held_;
  size_t updated_count_ = 0;
  Parameter alias_;
  bool computes_with_alias_ = false;
  Share tp_, dp_;
  Tensor fp8_scales_;
};

}  // namespace eagerpipe
