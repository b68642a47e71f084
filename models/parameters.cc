#include "models/parameters.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

namespace eagerpipe {
namespace {

Tensor AllocateLike(Arena& arena, DType dtype, const Tensor& shape) {
  return arena.Allocate(dtype, shape.rows, shape.cols);
}

// The blocks of `slice` that fall to a replica.
std::vector<Piece> PiecesOf(const Slice& slice, Share replica) {
  const int64_t rows = CeilDiv(slice.rows, replica.count);
  const Block mine{replica.index * rows, rows, 0, slice.cols};
  std::vector<Piece> pieces;
  int64_t start = 0;
  for (const Block& block : slice.blocks) {
    const Block both = Overlap(mine, {start, block.rows, 0, slice.cols});
    if (both.size() > 0) {
      pieces.push_back({{block.first_row + both.first_row - start, both.rows, block.first_col, block.cols},
                        mine.IndexOf(both.first_row, 0)});
    }
    start += block.rows;
  }
  return pieces;
}

}  // namespace

Parameters::Parameters(const std::vector<ParameterSpec>& table, const std::function<bool(int)>& holds_layer,
                       Share tensor, Share replica)
    : holds_head_(holds_layer(table.back().layer)), tensor_(tensor), replica_(replica) {
  for (int index = 0; index < std::ssize(table); ++index) {
    const ParameterSpec& spec = table[index];
    if (!holds_layer(spec.layer) && !(spec.is_tied_copy && holds_layer(0))) continue;
    Parameter& parameter = spec.is_tied_copy ? tied_copy_ : owned_.emplace_back();
    parameter = {&spec, index, SliceOf(spec, tensor)};
    parameter.pieces = PiecesOf(parameter.slice, replica);
    parameter.slice_pieces = PiecesOf(parameter.slice, Share());
  }
}

void Parameters::AllocateWeights(Arena& arena, DType dtype, bool fp8) {
  std::vector<Parameter*> quantized;
  const auto allocate = [&](Parameter& parameter, bool is_used_here) {
    const ParameterSpec& spec = *parameter.spec;
    const Slice& slice = parameter.slice;
    const int64_t rows = RoundUp(slice.rows, replica_.count);
    const auto unpadded = [&](Tensor padded) {
      return spec.is_vector ? Tensor{padded.data, padded.dtype, 1, slice.rows} : padded.Rows(0, slice.rows);
    };
    if (parameter.padded_weight.empty()) parameter.padded_weight = arena.Allocate(dtype, rows, slice.cols);
    parameter.padded_grad = arena.Allocate(DType::kF32, rows, slice.cols);
    parameter.operand = parameter.weight = unpadded(parameter.padded_weight);
    parameter.grad = unpadded(parameter.padded_grad);
    parameter.own.weight = parameter.padded_weight.Part(replica_);
    parameter.own.grad = parameter.padded_grad.Part(replica_);
    if (fp8 && is_used_here && spec.layer > 0 && (spec.role == Role::kIn || spec.role == Role::kOut))
      quantized.push_back(&parameter);
  };
  for (Parameter& parameter : owned_) allocate(parameter, true);
  if (owns_tied_weight()) tied_copy_.padded_weight = owned_[0].padded_weight;
  if (tied_copy_.spec != nullptr) allocate(tied_copy_, holds_head_);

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

void Parameters::AllocateOptimizerState(Arena& arena) {
  for (Parameter& parameter : owned_) {
    AdamTensors& own = parameter.own;
    own.master = own.weight.dtype == DType::kF32 ? own.weight : AllocateLike(arena, DType::kF32, own.weight);
    own.momentum = AllocateLike(arena, DType::kF32, own.weight);
    own.variance = AllocateLike(arena, DType::kF32, own.weight);
  }
}

void Parameters::Randomize(Ops& ops, uint64_t seed) {
  for (const Parameter& parameter : owned_) {
    const ParameterSpec& spec = *parameter.spec;
    const Block whole = WholeOf(spec);
    for (const Piece& piece : parameter.pieces) {
      ops.FillNormal(
          piece.In(parameter.own.master), XXH64(spec.name.data(), spec.name.size(), seed), spec.init_mean,
          spec.init_stddev,
          {whole.IndexOf(piece.block.first_row, piece.block.first_col), whole.cols - piece.block.cols});
    }
  }
}

void Parameters::PublishMasters(Ops& ops) {
  for (const Parameter& parameter : owned_) {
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
  for (const Parameter& parameter : owned_) ops.Quantize(parameter.operand);
}

const Parameter& Parameters::Get(int layer, Role role) const {
  const auto is_it = [&](const Parameter& parameter) {
    return parameter.spec != nullptr && parameter.spec->layer == layer && parameter.spec->role == role;
  };
  if (is_it(tied_copy_)) return tied_copy_;
  const auto found = std::ranges::find_if(owned_, is_it);
  static const Parameter absent;
  return found != owned_.end() ? *found : absent;
}

}  // namespace eagerpipe
