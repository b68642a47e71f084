#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "models/layers/layer.h"
#include "models/layers/work.h"

namespace eagerpipe {

// What a layer declares about itself. The planner, the monitor and the checkpoints know layers only by this.

struct Extent {
  std::string what;  // for messages
  int64_t size = 0;

  bool operator==(const Extent&) const = default;
};

// The tensors that a `Hook` is shown on either side of one of a layer's parameters.
struct HookedModule {
  std::string role;
  std::optional<HookPoint> input, output;
};

struct LayerTraits {
  std::string kind;  // "attention", say: it names the layer's parameters and its costs
  bool is_in_block = false;
  std::vector<Extent> sharded_extents;  // which the tensor-parallel size must divide
  std::vector<Extent> matmul_widths;    // beside the hidden size, over all tensor-parallel ranks
  std::vector<HookedModule> hooked_modules;
  // In FP8, the mixer writes its output and its input's gradient straight into scaled copies, so that hooks
  // cannot see those two.
  bool mixer_quantizes = false;
  bool has_learned_positions = false;
  std::optional<RouterShape> router;  // of a mixture of experts
  std::string router_role;            // of that router's weight
};

// Keys and values, with no spaces in either.
using Fields = std::vector<std::pair<std::string, std::string>>;

LayerTraits TraitsOf(const ModelConfig& config, const LayerSpec& spec);

// Everything in `spec` that changes the arithmetic.
Fields FieldsOf(const ModelConfig& config, const LayerSpec& spec);

// As in "embedding" or "blocks.3.attention".
std::string NameOfLayer(const ModelConfig& config, int layer);

void AppendParameters(const ModelConfig& config, int layer, std::vector<ParameterSpec>& table);

std::unique_ptr<Layer> CreateLayer(const ModelContext& context, int layer);

// Each kind of layer answers those in its own file. A kind that lacks an answer does not compile.
class ParameterList;
#define EP_DECLARE_LAYER(Spec)                                                              \
  LayerTraits DeclareTraits(const Spec& spec, const ModelConfig& config);                   \
  Fields DeclareFields(const Spec& spec, const ModelConfig& config);                        \
  void DeclareParameters(const Spec& spec, const ModelConfig& config, ParameterList& list); \
  LayerWork DeclareWork(const Spec& spec, const WorkInputs& inputs);                        \
  std::unique_ptr<Layer> BuildLayer(const Spec& spec, const ModelContext& context, int layer)

EP_DECLARE_LAYER(EmbeddingSpec);
EP_DECLARE_LAYER(AttentionSpec);
EP_DECLARE_LAYER(MlpSpec);
EP_DECLARE_LAYER(MoeSpec);
EP_DECLARE_LAYER(HeadSpec);

#undef EP_DECLARE_LAYER

}  // namespace eagerpipe
