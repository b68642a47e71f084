#include "tests/support/op_cases.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>

namespace eagerpipe {

double BytesOf(std::initializer_list<Tensor> tensors) {
  double bytes = 0;
  for (const Tensor& tensor : tensors) bytes += static_cast<double>(tensor.bytes());
  return bytes;
}

namespace {

// Every third id repeats one of the last three; with `masked`, every seventh is -1.
Tensor RandomTokens(Backend& backend, int64_t count, int64_t vocabulary, bool masked) {
  std::vector<float> ids(count);
  for (int64_t i = 0; i < count; ++i) {
    const auto id = static_cast<int64_t>(RandomBits(7, i) % (i % 3 == 0 ? 3 : vocabulary));
    ids[i] = masked && i % 7 == 6 ? -1 : static_cast<float>(vocabulary - 1 - id);
  }
  return backend.Upload(DType::kI32, count, 1, ids);
}

// out [rows, cols] = op(a) op(b), over `depth`. A weight gradient is FP32 and adds to itself.
OpCase MatmulCase(std::string name, int64_t rows, int64_t cols, int64_t depth, MatmulOptions options,
                  bool adds, bool biased = false) {
  return {std::move(name), [=](Backend& backend, DType dtype) {
            const Tensor a =
                options.transpose_a ? backend.Random(dtype, depth, rows) : backend.Random(dtype, rows, depth);
            const Tensor b =
                options.transpose_b ? backend.Random(dtype, cols, depth) : backend.Random(dtype, depth, cols);
            const Tensor out = options.transpose_a ? backend.Random(DType::kF32, rows, cols)
                                                   : backend.Output(dtype, rows, cols);
            MatmulOptions all = options;
            if (biased) all.bias = backend.Random(dtype, 1, cols);
            if (adds) all.addend = options.transpose_a ? out : backend.Random(dtype, rows, cols);
            return PreparedOp{[=, &backend] { backend.ops().Matmul(out, a, b, all); },
                              {out},
                              0,
                              2 * static_cast<double>(rows * cols * depth)};
          }};
}

void AddLinear(std::vector<OpCase>& cases, const std::string& name, int64_t tokens, int64_t inputs,
               int64_t outputs, bool residual) {
  cases.push_back(MatmulCase(name + "_forward", tokens, outputs, inputs, {.transpose_b = true}, residual));
  cases.push_back(MatmulCase(name + "_input_grad", tokens, inputs, outputs, {}, false));
  cases.push_back(MatmulCase(name + "_weight_grad", outputs, inputs, tokens, {.transpose_a = true}, true));
}

PreparedOp Norm(const OpSizes& sizes, bool backward, bool in_block, bool centered, Backend& backend,
                DType dtype) {
  const int64_t tokens = sizes.shape.tokens();
  const NormTensors norm{backend.Random(dtype, tokens, sizes.hidden), backend.Random(dtype, 1, sizes.hidden),
                         centered ? backend.Random(dtype, 1, sizes.hidden) : Tensor(),
                         backend.Output(DType::kF32, tokens, 2)};
  const Tensor y = backend.Output(dtype, tokens, sizes.hidden);
  const auto forward = [=, &backend] { backend.ops().Norm(y, norm, 1e-3F); };
  if (!backward) return {forward, {y, norm.statistics}, BytesOf({y, y})};
  forward();
  const NormGradients gradients{.dy = backend.Random(dtype, tokens, sizes.hidden),
                                .residual = in_block ? backend.Random(dtype, tokens, sizes.hidden) : Tensor(),
                                .dx = in_block ? norm.x : backend.Output(dtype, tokens, sizes.hidden),
                                .dweight = backend.Random(DType::kF32, 1, sizes.hidden),
                                .dbias = backend.Random(DType::kF32, 1, sizes.hidden),
                                .residual_sums = in_block && (centered || sizes.hidden % 2 == 1)
                                                     ? backend.Random(DType::kF32, 1, sizes.hidden)
                                                     : Tensor(),
                                .accumulate = in_block};
  return {[=, &backend] { backend.ops().NormBackward(norm, gradients); },
          {gradients.dx, gradients.dweight, gradients.dbias, gradients.residual_sums},
          BytesOf({y, y, y, gradients.residual})};
}

// Zero-centred, with the residual added: a norm after a sublayer.
PreparedOp PostNorm(const OpSizes& sizes, bool backward, Backend& backend, DType dtype) {
  const auto rows = [&] { return backend.Random(dtype, sizes.shape.tokens(), sizes.hidden); };
  const NormTensors norm{.x = rows(),
                         .weight = backend.Random(dtype, 1, sizes.hidden),
                         .statistics = backend.Output(DType::kF32, sizes.shape.tokens(), 2),
                         .weight_offset = 1};
  const Tensor y = rows(), residual = rows();
  const auto forward = [=, &backend] { backend.ops().Norm(y, norm, 1e-3F, residual); };
  if (!backward) return {forward, {y}, BytesOf({y, y, y})};
  forward();
  const NormGradients gradients{
      .dy = residual, .dx = norm.x, .dweight = backend.Output(DType::kF32, 1, y.cols)};
  return {[=, &backend] { backend.ops().NormBackward(norm, gradients); },
          {norm.x, gradients.dweight},
          BytesOf({y, y, y})};
}

enum class QkStep : uint8_t { kSquares, kForward, kBackward };

// As the second of two tensor-parallel ranks.
PreparedOp QkNorm(const OpSizes& sizes, QkStep step, Backend& backend, DType dtype) {
  const AttentionShape shape = sizes.shape;
  const auto sums = [&] {
    return backend.Upload(DType::kF32, 2 * shape.tokens(), 2, std::vector<float>(4 * shape.tokens(), 3));
  };
  const QkNormTensors norm{backend.Random(dtype, shape.tokens(), shape.qkv_width()),
                           backend.Random(dtype, 1, shape.query_width() + shape.kv_width()), sums(), shape,
                           1e-2F};
  const Tensor y = backend.Random(dtype, norm.qkv.rows, norm.qkv.cols), dots = sums();
  const auto squares = [=, &backend] {
    backend.ops().QkDots(norm.squares.Part({1, 2}), norm.qkv, norm.qkv, {}, shape);
  };
  if (step == QkStep::kSquares) return {squares, {norm.squares}, BytesOf({y})};
  squares();
  if (step == QkStep::kForward)
    return {[=, &backend] { backend.ops().QkNorm(y, norm); }, {y}, BytesOf({y, y})};
  backend.ops().QkDots(dots.Part({1, 2}), norm.qkv, y, norm.weight, shape);
  const Tensor dweight = backend.Random(DType::kF32, 1, norm.weight.cols);
  return {[=, &backend] { backend.ops().QkNormBackward(norm, y, dots, dweight, true); },
          {norm.qkv, dots, dweight},
          BytesOf({y, y, y})};
}

PreparedOp Rope(const OpSizes& sizes, bool inverse, bool partial, Backend& backend, DType dtype) {
  const AttentionShape shape = sizes.shape;
  const Tensor qkv = backend.Random(dtype, shape.tokens(), shape.qkv_width());
  const Tensor out = inverse ? backend.Output(dtype, qkv.rows, qkv.cols) : qkv;
  const Tensor table =
      backend.Random(DType::kF32, shape.seq, partial ? RoundUp(shape.head_dim / 2 + 1, 2) : shape.head_dim);
  const Tensor moved{nullptr, dtype, qkv.rows, qkv.cols - (inverse ? 0 : shape.kv_width())};
  return {
      [=, &backend] { backend.ops().Rope(out, qkv, table, shape, inverse); }, {out}, BytesOf({moved, moved})};
}

// The lengths of a sequence's documents, which repeat. None for one document.
using Lengths = std::vector<int>;

Tensor DocumentPositions(Backend& backend, const AttentionShape& shape, const Lengths& lengths) {
  if (lengths.empty()) return {};
  std::vector<float> positions(shape.tokens());
  for (int64_t i = 0, document = 0, position = 0; i < shape.tokens(); ++i, ++position) {
    if (i % shape.seq == 0 || position == lengths[document % lengths.size()]) position = 0, ++document;
    positions[i] = static_cast<float>(position);
  }
  return backend.Upload(DType::kI32, shape.tokens(), 1, positions);
}

// More than ragged attention has entries for, before and after a long one.
Lengths Crowded() {
  Lengths lengths(37, 1);
  lengths.insert(lengths.end(), {3, 130, 2});
  return lengths;
}

PreparedOp Attention(const OpSizes& sizes, bool backward, const Lengths& lengths, Backend& backend,
                     DType dtype) {
  const AttentionShape shape = sizes.shape;
  const AttentionTensors tensors{backend.Random(dtype, shape.tokens(), shape.qkv_width()),
                                 backend.Output(dtype, shape.tokens(), shape.query_width()),
                                 backend.Output(DType::kF32, 1, shape.tokens() * shape.heads),
                                 DocumentPositions(backend, shape, lengths)};
  const double flops = 2 * static_cast<double>(shape.tokens() * shape.seq * shape.query_width());
  const auto forward = [=, &backend] { backend.ops().Attention(tensors, shape); };
  if (!backward) return {forward, {tensors.out, tensors.log_sum_exp}, 0, flops};
  forward();
  const Tensor dout = backend.Random(dtype, shape.tokens(), shape.query_width());
  const Tensor dqkv = backend.Output(dtype, shape.tokens(), shape.qkv_width());
  return {
      [=, &backend] { backend.ops().AttentionBackward(dqkv, dout, tensors, shape); }, {dqkv}, 0, 2 * flops};
}

PreparedOp Glu(const OpSizes& sizes, bool backward, GateActivation activation, Backend& backend,
               DType dtype) {
  const Tensor gate_up = backend.Random(dtype, sizes.shape.tokens(), 2 * sizes.ffn, 4);
  const Tensor out = backend.Random(dtype, gate_up.rows, sizes.ffn);
  if (!backward)
    return {[=, &backend] { backend.ops().Glu(out, gate_up, activation); }, {out}, BytesOf({gate_up, out})};
  return {[=, &backend] { backend.ops().GluBackward(gate_up, out, activation); },
          {gate_up},
          BytesOf({gate_up, gate_up, out})};
}

PreparedOp Gelu(const OpSizes& sizes, bool backward, Backend& backend, DType dtype) {
  const Tensor x = backend.Random(dtype, sizes.shape.tokens(), sizes.ffn, 3),
               y = backend.Random(dtype, x.rows, x.cols);
  if (!backward) return {[=, &backend] { backend.ops().Gelu(y, x); }, {y}, BytesOf({x, y})};
  const Tensor dbias = backend.Random(DType::kF32, 1, x.cols);
  return {[=, &backend] { backend.ops().GeluBackward(x, y, dbias, true); }, {x, dbias}, BytesOf({x, x, y})};
}

PreparedOp HeadNorm(const OpSizes& sizes, bool backward, Backend& backend, DType dtype) {
  const AttentionShape shape = sizes.shape;
  const HeadNormTensors norm{backend.Random(dtype, shape.tokens(), shape.qkv_width()),
                             backend.Random(dtype, 1, int64_t{2} * shape.head_dim), shape, 1e-2F, 1};
  const Tensor y = backend.Random(dtype, norm.qkv.rows, norm.qkv.cols),
               dweight = backend.Random(DType::kF32, 1, norm.weight.cols);
  if (!backward) return {[=, &backend] { backend.ops().HeadNorm(y, norm); }, {y}, BytesOf({y, y})};
  return {[=, &backend] { backend.ops().HeadNormBackward(norm, y, dweight, true); },
          {norm.qkv, dweight},
          BytesOf({y, y, y})};
}

// The queries' and the values' blocks of a fused projection, at rank 3.
PreparedOp Blocks(const OpSizes& sizes, bool gathers, Backend& backend, DType dtype) {
  const AttentionShape shape = sizes.shape;
  const BlockDiagonal layout{
      2, 3, {0, shape.query_width() + shape.kv_width()}, {shape.query_width(), shape.kv_width()}};
  const Tensor full = backend.Random(gathers ? DType::kF32 : dtype, shape.qkv_width(), 6),
               compact = backend.Random(full.dtype, shape.query_width() + shape.kv_width(), 3);
  if (gathers)
    return {[=, &backend] { backend.ops().GatherBlocks(compact, full, layout, true); },
            {compact},
            BytesOf({compact, compact, compact})};
  return {
      [=, &backend] { backend.ops().SpreadBlocks(full, compact, layout); }, {full}, BytesOf({full, compact})};
}

PreparedOp SumRows(const OpSizes& sizes, Backend& backend, DType dtype) {
  const Tensor x = backend.Random(dtype, sizes.shape.tokens(), sizes.ffn),
               sums = backend.Output(DType::kF32, 1, x.cols);
  return {[=, &backend] { backend.ops().SumRows(sums, x, false, 0.3F); }, {sums}, BytesOf({x})};
}

// A tensor rank's part of the vocabulary, with ids on both sides of it.
struct VocabularySlice {
  int64_t first, size;
};
VocabularySlice MiddleOf(int64_t vocabulary) { return {vocabulary / 4, vocabulary - vocabulary / 4 - 1}; }

PreparedOp Embed(const OpSizes& sizes, bool backward, bool sliced, Backend& backend, DType dtype) {
  const VocabularySlice held = sliced ? MiddleOf(sizes.vocabulary) : VocabularySlice{0, sizes.vocabulary};
  const TokenIds tokens(RandomTokens(backend, sizes.shape.tokens(), sizes.vocabulary, false), held.first);
  const Tensor table = backend.Random(backward ? DType::kF32 : dtype, held.size, sizes.hidden);
  const Tensor rows = backend.Random(dtype, tokens.ids.rows, sizes.hidden);
  if (!backward)
    return {[=, &backend] { backend.ops().Embed(rows, table, tokens, /*accumulate=*/!sliced, 1.5F); },
            {rows},
            BytesOf({rows, rows, rows})};
  return {[=, &backend] { backend.ops().EmbedBackward(table, rows, tokens, 1.5F); },
          {table},
          5 * BytesOf({rows})};
}

PreparedOp CrossEntropy(const OpSizes& sizes, int64_t multiple, Backend& backend, DType dtype) {
  const Tensor targets = RandomTokens(backend, sizes.shape.tokens(), sizes.vocabulary, true);
  const Tensor logits = backend.Random(dtype, targets.rows, RoundUp(sizes.vocabulary, multiple), 5);
  const Tensor loss = backend.Upload(DType::kF64, 1, 1, {3}), scale = backend.Scalar(0.25F);
  return {[=, &backend] { backend.ops().CrossEntropy(logits, {loss, targets, sizes.vocabulary, scale}); },
          {loss, logits},
          BytesOf({logits, logits})};
}

// The second of three slices of the vocabulary.
PreparedOp SlicedLoss(const OpSizes& sizes, bool only_log_sums, Backend& backend, DType dtype) {
  const VocabularySlice held = MiddleOf(sizes.vocabulary);
  const Tensor targets = RandomTokens(backend, sizes.shape.tokens(), sizes.vocabulary, true);
  const Tensor logits = backend.Random(dtype, targets.rows, RoundUp(held.size, 64), 5);
  const Tensor log_sums = backend.Random(DType::kF32, 3, targets.rows, 10), own = log_sums.Rows(1, 1);
  const auto log_sum_exp = [=, &backend] { backend.ops().LogSumExp(own, logits, held.size); };
  if (only_log_sums) return {log_sum_exp, {log_sums}, BytesOf({logits})};
  log_sum_exp();
  const LossArguments loss{backend.Upload(DType::kF64, 1, 1, {3}),
                           targets,
                           held.size,
                           backend.Scalar(0.25F),
                           held.first,
                           log_sums};
  return {[=, &backend] { backend.ops().CrossEntropy(logits, loss); },
          {loss.loss_sum, logits},
          BytesOf({logits, logits})};
}

enum class Summarized : uint8_t { kResiduals, kLogits, kGradient, kSigns, kUpdate };

std::vector<SummaryTask> SummaryTasks(const OpSizes& sizes, Summarized what, Backend& backend, DType dtype) {
  const auto like_a_weight = [&] { return backend.Random(DType::kF32, 2 * sizes.ffn, sizes.hidden); };
  const int64_t padded = RoundUp(sizes.vocabulary, 64);
  if (what == Summarized::kGradient) return {{like_a_weight()}};
  if (what == Summarized::kSigns)
    return {{like_a_weight(), like_a_weight(), {SummaryFormula::kSignAgreement}}};
  if (what == Summarized::kLogits)
    return {{.x = backend.Random(dtype, sizes.shape.tokens(), padded), .padding = padded - sizes.vocabulary}};
  if (what == Summarized::kUpdate) {
    const SummaryTask task{like_a_weight(), like_a_weight(), {SummaryFormula::kAdamRatio, 1.5F, 2, 1e-3F}};
    backend.ops().FillNormal(task.y, 0, 2, 0);
    return {task};
  }
  std::vector<SummaryTask> tasks(4);
  for (SummaryTask& task : tasks) task.x = backend.Random(dtype, sizes.shape.tokens(), sizes.hidden);
  return tasks;
}

PreparedOp Summarize(const OpSizes& sizes, Summarized what, Backend& backend, DType dtype) {
  std::vector<SummaryTask> tasks = SummaryTasks(sizes, what, backend, dtype);
  PreparedOp op;
  for (SummaryTask& task : tasks) {
    const int64_t values = kSummaryValues + (what == Summarized::kUpdate ? kSummaryBins : 0);
    task.out = backend.Upload(DType::kF64, values, 1, std::vector<float>(values, NAN));
    // Extremes, sums and counts apart, so that large ones hide no error in the others.
    op.outputs.insert(op.outputs.end(),
                      {task.out.Rows(0, 2), task.out.Rows(2, 2), task.out.Rows(4, values - 4)});
    op.bytes += BytesOf({task.x, task.y});
  }
  op.run = [=, &backend] { backend.ops().Summarize(tasks, 0.5F); };
  return op;
}

// Of the queries from `first_query` on.
PreparedOp AttentionEntropy(const OpSizes& sizes, int first_query, const Lengths& lengths, Backend& backend,
                            DType dtype) {
  const AttentionShape shape = sizes.shape;
  const int queries = shape.seq - first_query;
  const Tensor qkv = backend.Random(dtype, shape.seq, shape.qkv_width());
  const Tensor positions = DocumentPositions(backend, shape, lengths),
               out = backend.Output(DType::kF32, 2, queries);
  const AttentionHead head{qkv.Rows(first_query, queries),       qkv,   shape.query_width(),
                           positions.Rows(first_query, queries), shape, first_query};
  return {[=, &backend] { backend.ops().AttentionEntropy(out, head); },
          {out},
          0,
          static_cast<double>(queries) * shape.seq * shape.head_dim};
}

PreparedOp SoftmaxEntropy(const OpSizes& sizes, Backend& backend, DType /*dtype*/) {
  const Tensor logits = backend.Random(DType::kF32, sizes.shape.tokens(), 64, 3);
  const Tensor out = backend.Output(DType::kF32, 1, logits.rows);
  return {[=, &backend] { backend.ops().SoftmaxEntropy(out, logits, 60); }, {out}, BytesOf({logits})};
}

// More tasks than one launch takes: a weight in both directions, and then small ones, some without rows.
PreparedOp MatVecs(const OpSizes& sizes, Backend& backend, DType dtype) {
  constexpr int kTasks = 62;
  const Tensor weight = backend.Random(dtype, sizes.ffn, sizes.hidden), small = backend.Random(dtype, 2, 3);
  const Tensor x = backend.Random(DType::kF32, std::max<int64_t>({sizes.ffn, sizes.hidden, 3}), 1);
  const Tensor ys = backend.Random(DType::kF32, sizes.ffn + sizes.hidden + int64_t{3} * kTasks, 1);
  std::vector<MatVecTask> tasks;
  int64_t used = 0;
  for (int i = 0; i < kTasks; ++i) {
    const Tensor matrix = i < 2 ? weight : small.Rows(0, i % 3);
    const bool transposed = i % 2 == 1;
    const auto [outputs, inputs] =
        transposed ? std::pair(matrix.cols, matrix.rows) : std::pair(matrix.rows, matrix.cols);
    tasks.push_back({ys.Rows(used, outputs), matrix, x.Rows(0, inputs), transposed});
    used += outputs;
  }
  return {[=, &backend] { backend.ops().MatVecs(tasks); }, {ys}, BytesOf({weight, weight})};
}

PreparedOp AdamW(const OpSizes& sizes, Backend& backend, DType dtype) {
  const auto random = [&] { return backend.Random(DType::kF32, 2 * sizes.ffn, sizes.hidden); };
  AdamTensors tensors{{}, random(), random(), random(), random()};
  backend.ops().FillNormal(tensors.variance, 0, 2, 0);
  tensors.weight = dtype == DType::kF32 ? tensors.master : backend.Output(dtype, 2 * sizes.ffn, sizes.hidden);
  const AdamStep step{0.5F, 0.99F, 0.1F, 0.95F, 0.05F, 0.3F, 1.5F, 1e-3F};
  return {[=, &backend] { backend.ops().AdamW(tensors, step); },
          {tensors.weight, tensors.master, tensors.momentum, tensors.variance},
          7 * BytesOf({tensors.master}) + (dtype == DType::kF32 ? 0 : BytesOf({tensors.weight}))};
}

enum class FlatOp : uint8_t {
  kSumSquares,
  kAdd,
  kAddActivations,
  kScale,
  kConvert,
  kFillNormal,
  kFillNormalBlock,
  kCopy
};

PreparedOp Flat(const OpSizes& sizes, FlatOp op, Backend& backend, DType dtype) {
  const Tensor x = backend.Random(op == FlatOp::kAddActivations || op == FlatOp::kScale ? dtype : DType::kF32,
                                  2 * sizes.ffn, sizes.hidden);
  const Tensor y =
      backend.Random(op == FlatOp::kAdd || op == FlatOp::kCopy ? DType::kF32 : dtype, x.rows, x.cols);
  const Tensor sum = backend.Upload(DType::kF64, 1, 1, {NAN});
  Ops& ops = backend.ops();
  switch (op) {
    case FlatOp::kSumSquares:
      return {[=, &ops] { ops.SumSquares(sum, x); }, {sum}, BytesOf({x})};
    case FlatOp::kAdd:
    case FlatOp::kAddActivations:
      return {[=, &ops] { ops.Add(y, x); }, {y}, BytesOf({x, y, y})};
    case FlatOp::kScale:
      return {[=, &ops] { ops.Scale(y, x, 0.3F); }, {y}, BytesOf({x, y})};
    case FlatOp::kConvert:
      return {[=, &ops] { ops.Convert(y, x); }, {y}, BytesOf({x, y})};
    case FlatOp::kFillNormal:
      return {[=, &ops] { ops.FillNormal(y, 5, 1, 2); }, {y}, BytesOf({y})};
    case FlatOp::kFillNormalBlock:
      return {[=, &ops] { ops.FillNormal(y, 5, 1, 2, {.first = (int64_t{1} << 32) + 3, .row_gap = 5}); },
              {y},
              BytesOf({y})};
    case FlatOp::kCopy:
      break;
  }
  return {[=, &backend] { backend.stream().Copy(y, x); }, {y}, BytesOf({x, y})};
}

}  // namespace

std::vector<OpCase> OpCases(const OpSizes& sizes) {
  using std::bind_front;
  const Lengths packed = {1, 4, 16, 64, 256};
  OpSizes windowed = sizes;
  windowed.shape.window = sizes.shape.seq / 4 + 2;
  windowed.shape.score_scale = 0.8F * sizes.shape.scale();
  std::vector<OpCase> cases = {
      {"copy", bind_front(Flat, sizes, FlatOp::kCopy)},
      {"norm", bind_front(Norm, sizes, false, false, false)},
      {"norm_backward", bind_front(Norm, sizes, true, true, false)},
      {"final_norm_backward", bind_front(Norm, sizes, true, false, false)},
      {"layer_norm", bind_front(Norm, sizes, false, false, true)},
      {"layer_norm_backward", bind_front(Norm, sizes, true, true, true)},
      {"head_norm", bind_front(HeadNorm, sizes, false)},
      {"head_norm_backward", bind_front(HeadNorm, sizes, true)},
      {"spread_blocks", bind_front(Blocks, sizes, false)},
      {"gather_blocks", bind_front(Blocks, sizes, true)},
      {"post_norm", bind_front(PostNorm, sizes, false)},
      {"post_norm_backward", bind_front(PostNorm, sizes, true)},
      {"qk_squares", bind_front(QkNorm, sizes, QkStep::kSquares)},
      {"qk_norm", bind_front(QkNorm, sizes, QkStep::kForward)},
      {"qk_norm_backward", bind_front(QkNorm, sizes, QkStep::kBackward)},
      {"gelu", bind_front(Gelu, sizes, false)},
      {"gelu_backward", bind_front(Gelu, sizes, true)},
      {"sum_rows", bind_front(SumRows, sizes)},
      {"packed_attention", bind_front(Attention, sizes, false, packed)},
      {"packed_attention_backward", bind_front(Attention, sizes, true, packed)},
      {"crowded_attention", bind_front(Attention, sizes, false, Crowded())},
      {"crowded_attention_backward", bind_front(Attention, sizes, true, Crowded())},
      {"rope", bind_front(Rope, sizes, false, false)},
      {"rope_backward", bind_front(Rope, sizes, true, false)},
      {"partial_rope", bind_front(Rope, sizes, false, true)},
      {"partial_rope_backward", bind_front(Rope, sizes, true, true)},
      {"window_attention", bind_front(Attention, windowed, false, Lengths())},
      {"window_attention_backward", bind_front(Attention, windowed, true, Lengths())},
      {"packed_window_attention_backward", bind_front(Attention, windowed, true, packed)},
      {"attention", bind_front(Attention, sizes, false, Lengths())},
      {"attention_backward", bind_front(Attention, sizes, true, Lengths())},
      {"swiglu", bind_front(Glu, sizes, false, GateActivation::kSilu)},
      {"swiglu_backward", bind_front(Glu, sizes, true, GateActivation::kSilu)},
      {"geglu", bind_front(Glu, sizes, false, GateActivation::kGelu)},
      {"geglu_backward", bind_front(Glu, sizes, true, GateActivation::kGelu)},
      {"embed", bind_front(Embed, sizes, false, false)},
      {"sliced_embed", bind_front(Embed, sizes, false, true)},
      {"embed_backward", bind_front(Embed, sizes, true, false)},
      {"sliced_embed_backward", bind_front(Embed, sizes, true, true)},
      {"cross_entropy", bind_front(CrossEntropy, sizes, 64)},
      {"cross_entropy_unpadded", bind_front(CrossEntropy, sizes, 1)},
      {"log_sum_exp", bind_front(SlicedLoss, sizes, true)},
      {"sliced_cross_entropy", bind_front(SlicedLoss, sizes, false)},
      {"summarize_residuals", bind_front(Summarize, sizes, Summarized::kResiduals)},
      {"summarize_logits", bind_front(Summarize, sizes, Summarized::kLogits)},
      {"summarize_gradient", bind_front(Summarize, sizes, Summarized::kGradient)},
      {"summarize_signs", bind_front(Summarize, sizes, Summarized::kSigns)},
      {"summarize_update", bind_front(Summarize, sizes, Summarized::kUpdate)},
      {"attention_entropy", bind_front(AttentionEntropy, sizes, 0, Lengths())},
      {"packed_window_attention_entropy",
       bind_front(AttentionEntropy, windowed, sizes.shape.seq / 3, packed)},
      {"softmax_entropy", bind_front(SoftmaxEntropy, sizes)},
      {"matvecs", bind_front(MatVecs, sizes)},
      {"adamw", bind_front(AdamW, sizes)},
      {"sum_squares", bind_front(Flat, sizes, FlatOp::kSumSquares)},
      {"add", bind_front(Flat, sizes, FlatOp::kAdd)},
      {"add_activations", bind_front(Flat, sizes, FlatOp::kAddActivations)},
      {"scale", bind_front(Flat, sizes, FlatOp::kScale)},
      {"convert", bind_front(Flat, sizes, FlatOp::kConvert)},
      {"fill_normal", bind_front(Flat, sizes, FlatOp::kFillNormal)},
      {"fill_normal_block", bind_front(Flat, sizes, FlatOp::kFillNormalBlock)},
  };
  const int64_t tokens = sizes.shape.tokens();
  cases.push_back(MatmulCase("biased_forward", tokens, sizes.hidden, sizes.ffn,
                             {.transpose_b = true, .scale = 0.3F}, true, true));
  AddLinear(cases, "qkv", tokens, sizes.hidden, sizes.shape.qkv_width(), false);
  AddLinear(cases, "out", tokens, sizes.shape.query_width(), sizes.hidden, true);
  AddLinear(cases, "gate_up", tokens, sizes.hidden, 2 * sizes.ffn, false);
  AddLinear(cases, "down", tokens, sizes.ffn, sizes.hidden, true);
  AddLinear(cases, "head", tokens, sizes.hidden, RoundUp(sizes.vocabulary, 64), false);
  return cases;
}

}  // namespace eagerpipe
