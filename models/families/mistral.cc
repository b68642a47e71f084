#include "models/families/decoder.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

void DescribeMistral(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  decoder.attention.rope = ReadRope(keys, decoder.attention.head_dim);
  const std::vector<int> windows = ReadWindows(keys, decoder.blocks, [](int) { return true; });
  decoder.Stack(model, [&](int block, AttentionSpec& attention) { attention.window = windows[block]; });
}

}  // namespace

Family MistralFamily() {
  return {"mistral",
          "MistralForCausalLM",
          With(Sizes(32000, 4096, 32, 32, 8, 14336, 131072),
               {{"rms_norm_eps", 1e-6}, {"rope_theta", 1e4}, {"sliding_window", 4096}}),
          DescribeMistral,
          {{"mistral-7b", With(Sizes(32768, 4096, 32, 32, 8, 14336, 32768),
                               {{"rms_norm_eps", 1e-5}, {"rope_theta", 1e6}, {"sliding_window", nullptr}})}}};
}

}  // namespace eagerpipe
