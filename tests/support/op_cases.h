#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include "tests/support/backend.h"

namespace eagerpipe {

// One operation with its inputs in place.
struct PreparedOp {
  std::function<void()> run;
  std::vector<Tensor> outputs;
  double bytes = 0, flops = 0;           // the least that it must move, or compute
  Fp8Format format = Fp8Format::kPlain;  // of its U8 outputs
};

struct OpCase {
  std::string name;
  std::function<PreparedOp(Backend&, DType)> prepare;
};

struct OpSizes {
  AttentionShape shape;
  int64_t hidden, ffn, vocabulary;
};

// Every operation, as a model of these sizes would call it. The parity tests and the benchmarks share the
// list.
std::vector<OpCase> OpCases(const OpSizes& sizes);
std::vector<OpCase> Fp8OpCases(const OpSizes& sizes);

struct ExpertSizes {
  int64_t tokens, hidden, width;
  RouterShape router;
};
std::vector<OpCase> ExpertOpCases(const ExpertSizes& sizes);

double BytesOf(std::initializer_list<Tensor> tensors);

}  // namespace eagerpipe
