#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "models/config.h"

namespace eagerpipe {

// What a parameter does in its layer.
enum class Role : uint8_t { kNorm, kNormBias, kIn, kInBias, kOut, kOutBias, kHeadNorm, kPositions };

// A Hugging Face tensor. A fused parameter stacks the rows of several; a vector's are its elements.
struct HfPart {
  std::string name;
  int64_t rows = 0;
  bool transposed = false;  // stored as [cols, rows], as GPT-2 does
};

// How a parameter is divided among tensor ranks. Each holds a whole copy of one that is not cut.
enum class Cut : uint8_t { kWhole, kRows, kColumns };

struct ParameterSpec {
  std::string name;  // the same under every layout
  int layer = 0;
  Role role = Role::kNorm;
  int64_t rows = 0, cols = 0;
  int64_t row_multiple = 1;  // that a rank pads its rows to, with zeros
  bool is_vector = false;    // one row, stored by Hugging Face with one dimension; gets no weight decay
  float init_mean = 0, init_stddev = 0;
  bool is_tied_copy = false;    // the head's use of the embedding: it has its own gradient and nothing else
  bool has_token_rows = false;  // a row for each token, so that it grows with the vocabulary
  std::vector<HfPart> parts;
  Cut cut = Cut::kWhole;
  std::vector<int64_t>
      sections;  // runs of rows that are each cut by themselves, such as queries, keys and values
};

// The shape that Hugging Face stores.
std::vector<int64_t> HfShape(const ParameterSpec& spec, const HfPart& part);

// Every parameter, in layer order. It drives allocation, initialisation, the optimizer and import.
std::vector<ParameterSpec> ParameterTable(const ModelConfig& config);

// A tied weight counts once.
int64_t CountParameters(const ModelConfig& config);

}  // namespace eagerpipe
