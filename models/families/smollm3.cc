#include "models/families/decoder.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

// In no_rope_layers, against its name, a 1 marks a block that has RoPE.
std::vector<bool> ReadRotatingBlocks(ConfigKeys& keys, int blocks) {
  const nlohmann::json marks = keys.Typed("no_rope_layers", nlohmann::json::array());
  const int period = keys.Size("no_rope_layer_interval", kMaxPositions);
  if (keys.Has("no_rope_layers") && std::ssize(marks) < blocks)
    keys.Refuse("no_rope_layers", absl::StrCat("it needs a 0 or a 1 for each of the ", blocks, " layers"));
  std::vector<bool> rotates(blocks);
  for (int block = 0; block < blocks; ++block)
    rotates[block] =
        block < std::ssize(marks) ? marks[block] != 0 && marks[block] != false : (block + 1) % period != 0;
  return rotates;
}

void DescribeSmolLm3(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  ReadAttentionBias(keys, decoder);
  ReadMlpBias(keys, decoder);
  decoder.attention.rope = ReadRope(keys, decoder.attention.head_dim);
  const std::vector<bool> rotates = ReadRotatingBlocks(keys, decoder.blocks);
  const std::vector<int> windows = ReadWindows(
      keys, decoder.blocks, [&](int block) { return keys.Switch("use_sliding_window") && !rotates[block]; });
  decoder.Stack(model, [&](int block, AttentionSpec& attention) {
    if (!rotates[block]) attention.rope.reset();
    attention.window = windows[block];
  });
}

}  // namespace

Family SmolLm3Family() {
  return {"smollm3",
          "SmolLM3ForCausalLM",
          With(Sizes(128256, 2048, 36, 16, 4, 11008, 32768), {{"rms_norm_eps", 1e-6},
                                                              {"rope_theta", 2e6},
                                                              {"no_rope_layer_interval", 4},
                                                              {"pad_token_id", 128004},
                                                              {"tie_word_embeddings", true}}),
          DescribeSmolLm3,
          {{"smollm3-3b", {{"rope_theta", 5e6}, {"max_position_embeddings", 65536}}}}};
}

}  // namespace eagerpipe
