#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "kernels/expert_arguments.h"

namespace eagerpipe {

// What a family says about each layer. A `module` is Hugging Face's name for the part, without ".weight". In
// a block it is relative to the block, so that blocks of one design have equal specs.

enum class NormKind : uint8_t {
  kAbsent,
  kRms,
  kZeroCentredRms,  // multiplies by 1 + weight
  kLayerNorm,
};

struct NormSpec {
  NormKind kind = NormKind::kAbsent;
  double epsilon = 0;
  std::string module;

  bool exists() const { return kind != NormKind::kAbsent; }
  bool operator==(const NormSpec&) const = default;
};

struct LinearSpec {
  std::vector<std::string> modules;  // one for each section of its outputs, or one that fuses them
  bool has_bias = false;
  bool stored_transposed = false;
  float init_divisor = 1;  // of the model's `init_stddev`

  bool operator==(const LinearSpec&) const = default;
};

// Rotary positions, on the first 2 x `frequencies.size()` values of each head.
struct RopeSpec {
  double theta = 0;
  std::string scaling;  // its name; this and `theta` are already in the frequencies
  std::vector<float> frequencies;
  std::vector<float> long_frequencies;  // if present, they serve sequences past `longest_short`
  int longest_short = 0;
  float amplitude = 1;  // of the cosines and sines

  int width() const { return 2 * static_cast<int>(frequencies.size()); }
  bool operator==(const RopeSpec&) const = default;
};

// y = x + PostNorm(scale * Out(Mixer(In(PreNorm(x))))). Either norm may be absent.
struct ResidualSpec {
  NormSpec pre_norm, post_norm;
  LinearSpec in, out;
  double scale = 1;

  bool operator==(const ResidualSpec&) const = default;
};

struct EmbeddingSpec {
  std::string module;
  double scale = 1;
  std::string positions_module;  // of learned positions; empty for none

  bool operator==(const EmbeddingSpec&) const = default;
};

struct AttentionSpec {
  ResidualSpec residual;
  int heads = 0, kv_heads = 0, head_dim = 0;
  NormSpec query_norm, key_norm;  // both or neither, of one kind, before RoPE
  bool norms_each_head = true;    // or else all heads together
  std::optional<RopeSpec> rope;
  int window = 0;          // a query sees this many keys, its own included; 0 for all before it
  double score_scale = 0;  // 0 for 1 / sqrt(head_dim)

  bool operator==(const AttentionSpec&) const = default;
};

enum class MlpActivation : uint8_t { kSwiGlu, kGeGlu, kGelu };  // GELU is the tanh approximation

struct MlpSpec {
  ResidualSpec residual;
  int width = 0;
  MlpActivation activation = MlpActivation::kSwiGlu;

  bool operator==(const MlpSpec&) const = default;
};

struct RouterSpec {
  RouterShape shape;
  std::string module;
  std::string bias;  // the whole name of the tensor that steers its choices; empty for none

  bool operator==(const RouterSpec&) const = default;
};

// A mixture of experts in an MLP's place: y = x + scale (Routed(PreNorm(x)) + Shared(PreNorm(x))).
struct MoeSpec {
  // One routed expert, with the layer's norm and scale. In its modules, {} stands for its number; without
  // that, a tensor stacks all experts along a first dimension.
  MlpSpec expert;
  RouterSpec router;
  std::optional<MlpSpec> shared;  // which every token takes
  std::string shared_gate;        // the module whose sigmoid weighs that one; empty for none

  bool operator==(const MoeSpec&) const = default;
};

struct HeadSpec {
  NormSpec norm;
  std::string module;
  double logit_scale = 1;

  bool operator==(const HeadSpec&) const = default;
};

using LayerSpec = std::variant<EmbeddingSpec, AttentionSpec, MlpSpec, MoeSpec, HeadSpec>;

// What trains in a layer. Parameters go by their roles.
struct LayerTuning {
  std::set<std::string> frozen;
  std::map<std::string, std::vector<int>> adapted;  // the parts of a weight that have a LoRA adapter
  bool trains = true;                               // anything at all
  bool needs_input_grad = true;                     // some earlier layer trains

  bool runs_backward() const { return trains || needs_input_grad; }
  bool operator==(const LayerTuning&) const = default;
};

// Which of a model's parameters train, as the user says it. See tuning.h.
struct Tuning {
  int lora_rank = 0;  // 0 for no LoRA; with it, only the adapters train
  double lora_alpha = 0;
  bool rank_stabilized = false;           // PEFT's use_rslora
  std::vector<std::string> lora_targets;  // none for every matrix of the blocks
  std::vector<std::string> frozen;

  bool is_partial() const { return lora_rank > 0 || !frozen.empty(); }
  // y = W x + scale B A x.
  double lora_scale() const { return lora_alpha / (rank_stabilized ? std::sqrt(lora_rank) : lora_rank); }
  bool operator==(const Tuning&) const = default;
};

}  // namespace eagerpipe
