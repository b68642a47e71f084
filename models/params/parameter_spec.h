#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace eagerpipe {

// A Hugging Face tensor. A fused parameter stacks the rows of several; a vector's are its elements.
struct HfPart {
  std::string name;
  int64_t rows = 0;
  bool transposed = false;  // stored as [cols, rows]
  int64_t stacked = 0;      // if positive, stored as [stacked, rows / stacked, cols]
};

// How a parameter is divided among tensor-parallel ranks.
enum class ShardDim : uint8_t { kReplicated, kRows, kColumns };

struct ParameterSpec {
  std::string name;  // the same under every layout
  int layer = 0;
  std::string role;  // its name inside its layer, such as "qkv" or "norm.bias"
  int64_t rows = 0, cols = 0;
  int64_t row_multiple = 1;       // that a rank pads its rows to, with zeros
  bool is_vector = false;         // one row, stored by Hugging Face with one dimension; gets no weight decay
  bool is_matmul_weight = false;  // so an FP8 run keeps quantised copies of it
  bool has_deferrable_grad = false;  // the W pass computes its gradient, and not the I pass
  bool has_token_rows = false;       // a row for each token, so that it grows with the vocabulary
  bool stacks_experts = false;       // of which a token uses only some
  bool is_router_bias = false;       // FP32 in every run; the experts' load moves it, and no gradient
  bool trains = true;  // a frozen one has no gradient, master copy or optimizer state, and is not saved
  float init_mean = 0, init_stddev = 0;
  float init_bound = 0;  // if positive, it starts uniform within this of zero
  // Of a LoRA matrix: the index of the weight that it adapts. Its parts are PEFT's tensors.
  std::optional<int> adapts;
  // The index of the parameter whose weight this one uses, as a tied head uses the embedding's. An alias has
  // its own gradient and nothing else.
  std::optional<int> alias_of;
  std::vector<HfPart> parts;
  ShardDim shard_dim = ShardDim::kReplicated;
  std::vector<int64_t> sections;  // runs of rows that are sharded separately: queries, keys and values, say
};

// PEFT's name for one of the two matrices, 'A' or 'B', that adapt `weight`.
std::string AdapterName(const HfPart& weight, char matrix);

// The shape that Hugging Face stores.
std::vector<int64_t> HfShape(const ParameterSpec& spec, const HfPart& part);

}  // namespace eagerpipe
