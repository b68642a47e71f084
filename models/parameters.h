#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/device/arena.h"
#include "kernels/ops.h"
#include "models/parameter_table.h"
#include "models/sharding.h"

namespace eagerpipe {

// A block of a parameter, and where it lies in a tensor of `Parameter::own`.
struct Piece {
  Block block;
  int64_t offset = 0;  // in elements

  Tensor In(Tensor own) const { return {own.Flat().Rows(offset, 0).data, own.dtype, block.rows, block.cols}; }
};

struct Parameter {
  const ParameterSpec* spec = nullptr;
  int index = 0;        // in the table
  Slice slice;          // what this tensor rank holds
  Tensor weight, grad;  // of that slice
  // The same with more rows of zeros, so that the replicas can take equal parts.
  Tensor padded_weight, padded_grad;
  AdamTensors own;            // the part that this replica updates; a tied copy has only `weight` and `grad`
  std::vector<Piece> pieces;  // what that part holds, zeros aside
  std::vector<Piece> slice_pieces;  // likewise, what `weight` and `grad` hold
  Operand operand;                  // `weight`, as products read it
  Tensor scales;                    // one `LinearScales`, if they read it in FP8
};

// The parameters of one rank's layers. A rank with a tied embedding also has the head's copy of it, whose
// weight is the embedding itself and whose gradient is where the head's gradient lands.
class Parameters {
 public:
  // `table` outlives this. Tensors are absent until they are allocated.
  Parameters(const std::vector<ParameterSpec>& table, const std::function<bool(int layer)>& holds_layer,
             Share tensor, Share replica);

  void AllocateWeights(Arena& arena, DType dtype, bool fp8);  // working weights and gradients
  void AllocateOptimizerState(Arena& arena);                  // master weights and Adam's moments

  // Random master weights, which depend on the seed, a parameter's name and an element's index alone.
  void Randomize(Ops& ops, uint64_t seed);

  // Rounds the master weights into this replica's part of the working ones.
  void PublishMasters(Ops& ops);

  // Moves the FP8 scales on to the next step, and quantises the weights with them. Without `keep` it only
  // forgets what the last pass met. A tied copy is left to the head, since it may not have arrived.
  // `loss_scale` is that pass's, or without `keep` the next one's.
  void UpdateFp8(Ops& ops, bool keep, float loss_scale);
  void QuantizeWeights(Ops& ops);
  Tensor fp8_scales() const { return fp8_scales_; }

  // Its tensors are absent if the layer has no such parameter.
  const Parameter& Get(int layer, Role role) const;

  // What this rank updates, in table order.
  const std::vector<Parameter>& owned() const { return owned_; }

  // `spec` is null unless the embeddings are tied and this rank holds the embedding or the head.
  const Parameter& tied_copy() const { return tied_copy_; }
  // Whether another tensor rank holds the same values, and is the one to count and save them.
  bool IsDuplicate(const Parameter& parameter) const {
    return parameter.spec->cut == Cut::kWhole && tensor_.index > 0;
  }
  bool owns_tied_weight() const {
    return tied_copy_.spec != nullptr && !owned_.empty() && owned_[0].index == 0;
  }

 private:
  std::vector<Parameter> owned_;
  Parameter tied_copy_;
  bool holds_head_;
  Share tensor_, replica_;
  Tensor fp8_scales_;
};

}  // namespace eagerpipe
