#include "tests/support/op_cases.h"

namespace eagerpipe {
namespace {

// An operand with a scale of 4, whose transposed copy is the second of two slots.
struct Fp8Buffers {
  Fp8Buffers(Backend& backend, Tensor plain, Fp8Format format)
      : by_rows(backend.Uninitialized(DType::kU8, plain.rows, plain.cols)),
        by_columns(backend.Uninitialized(DType::kU8, plain.cols, 2 * plain.rows)),
        scale(backend.Upload(DType::kF32, 1, 4, {0.25F, 4, 0, 0})),
        operand(plain) {
    backend.stream().Zero(by_columns);
    operand.format = format;
    operand.by_rows = by_rows.As<uint8_t>();
    operand.by_columns = by_columns.As<uint8_t>() + plain.rows;
    operand.column_stride = by_columns.cols;
    operand.scale = scale.As<Fp8Scale>();
  }

  PreparedOp WrittenBy(std::function<void()> run, int64_t bytes_read) const {
    return {std::move(run),
            {by_rows, by_columns, scale},
            static_cast<double>(bytes_read + 2 * by_rows.bytes()),
            0,
            operand.format};
  }

  Tensor by_rows, by_columns, scale;
  Operand operand;
};

PreparedOp Fp8Quantize(const OpSizes& sizes, Fp8Format format, Backend& backend, DType dtype) {
  const Fp8Buffers x(backend, backend.Random(dtype, sizes.shape.tokens(), sizes.hidden, 50),
                     format);  // some saturate
  return x.WrittenBy([=, &backend] { backend.ops().Quantize(x.operand); }, x.operand.plain.bytes());
}

PreparedOp Fp8Glu(const OpSizes& sizes, bool backward, GateActivation activation, Backend& backend,
                  DType dtype) {
  const Tensor gate_up = backend.Random(dtype, sizes.shape.tokens(), 2 * sizes.ffn),
               narrow = backend.Random(dtype, gate_up.rows, sizes.ffn);
  const Fp8Buffers out(backend, backward ? gate_up : narrow, backward ? Fp8Format::kE5M2 : Fp8Format::kE4M3);
  if (!backward)
    return out.WrittenBy([=, &backend] { backend.ops().Glu(out.operand, gate_up, activation); },
                         gate_up.bytes());
  return out.WrittenBy([=, &backend] { backend.ops().GluBackward(out.operand, narrow, activation); },
                       gate_up.bytes() + narrow.bytes());
}

PreparedOp Fp8CrossEntropy(const OpSizes& sizes, Backend& backend, DType dtype) {
  const int64_t tokens = sizes.shape.tokens();
  const Fp8Buffers logits(backend, backend.Random(dtype, tokens, RoundUp(sizes.vocabulary, 64), 3),
                          Fp8Format::kE5M2);
  std::vector<float> targets(tokens);
  for (int64_t i = 0; i < tokens; ++i) targets[i] = static_cast<float>(i * 7 % sizes.vocabulary - 1);
  const LossArguments loss{backend.Upload(DType::kF64, 1, 1, {0}),
                           backend.Upload(DType::kI32, tokens, 1, targets), sizes.vocabulary,
                           backend.Scalar(100)};
  PreparedOp op = logits.WrittenBy([=, &backend] { backend.ops().CrossEntropy(logits.operand, loss); },
                                   2 * logits.operand.plain.bytes());
  op.outputs.push_back(loss.loss_sum);
  return op;
}

enum class Fp8Pass : uint8_t { kForward, kInputGrad, kWeightGrad };

PreparedOp Fp8MatmulCase(int64_t tokens, int64_t inputs, int64_t outputs, Fp8Pass pass, bool biased,
                         Backend& backend, DType dtype) {
  const auto quantized = [&](int64_t rows, int64_t cols, Fp8Format format) {
    const Operand operand = Fp8Buffers(backend, backend.Random(dtype, rows, cols), format).operand;
    backend.ops().Quantize(operand);
    return operand;
  };
  const Operand a = pass == Fp8Pass::kForward ? quantized(tokens, inputs, Fp8Format::kE4M3)
                                              : quantized(tokens, outputs, Fp8Format::kE5M2);
  const Operand b = quantized(pass == Fp8Pass::kWeightGrad ? tokens : outputs, inputs, Fp8Format::kE4M3);
  const Tensor out = pass == Fp8Pass::kWeightGrad
                         ? backend.Random(DType::kF32, outputs, inputs)
                         : backend.Random(dtype, tokens, pass == Fp8Pass::kForward ? outputs : inputs);
  const MatmulOptions options{pass == Fp8Pass::kWeightGrad, pass == Fp8Pass::kForward,
                              pass == Fp8Pass::kWeightGrad || biased ? out : Tensor(),
                              biased ? backend.Random(dtype, 1, outputs) : Tensor()};
  return {[=, &backend] { backend.ops().Matmul(out, a, b, options); },
          {out},
          0,
          2 * static_cast<double>(tokens * inputs * outputs)};
}

}  // namespace

std::vector<OpCase> Fp8OpCases(const OpSizes& sizes) {
  using std::bind_front;
  const int64_t tokens = sizes.shape.tokens();
  std::vector<OpCase> cases = {
      {"fp8_quantize", bind_front(Fp8Quantize, sizes, Fp8Format::kE4M3)},
      {"fp8_quantize_gradient", bind_front(Fp8Quantize, sizes, Fp8Format::kE5M2)},
      {"fp8_swiglu", bind_front(Fp8Glu, sizes, false, GateActivation::kSilu)},
      {"fp8_swiglu_backward", bind_front(Fp8Glu, sizes, true, GateActivation::kSilu)},
      {"fp8_geglu", bind_front(Fp8Glu, sizes, false, GateActivation::kGelu)},
      {"fp8_geglu_backward", bind_front(Fp8Glu, sizes, true, GateActivation::kGelu)},
      {"fp8_cross_entropy", bind_front(Fp8CrossEntropy, sizes)},
      {"fp8_biased_forward",
       bind_front(Fp8MatmulCase, tokens, sizes.ffn, sizes.hidden, Fp8Pass::kForward, true)},
  };
  for (const auto& [name, outputs] : {std::pair<std::string, int64_t>("fp8_gate_up", 2 * sizes.ffn),
                                      {"fp8_head", RoundUp(sizes.vocabulary, 64)}}) {
    for (const auto& [suffix, pass] : {std::pair("_forward", Fp8Pass::kForward),
                                       {"_input_grad", Fp8Pass::kInputGrad},
                                       {"_weight_grad", Fp8Pass::kWeightGrad}}) {
      cases.push_back({name + suffix, bind_front(Fp8MatmulCase, tokens, sizes.hidden, outputs, pass, false)});
    }
  }
  return cases;
}

}  // namespace eagerpipe
