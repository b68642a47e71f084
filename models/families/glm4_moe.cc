#include "models/families/decoder.h"
#include "models/families/registry.h"
#include "models/families/rope_keys.h"

namespace eagerpipe {
namespace {

void ReadGlmRouter(ConfigKeys& keys, RouterSpec& router) {
  router.bias = "mlp.gate.e_score_correction_bias";
  RouterShape& shape = router.shape;
  shape.score = RouterScore::kSigmoid;
  shape.scale = static_cast<float>(keys.Positive("routed_scaling_factor", 1));
  shape.groups = keys.Size("n_group", kMaxExpertGroups, 1);
  shape.top_groups = keys.Size("topk_group", shape.groups, 1);
  if (shape.experts % shape.groups != 0 || shape.experts < 2 * shape.groups)
    keys.Refuse("n_group",
                absl::StrCat("it must divide the ", shape.experts, " experts into groups of two or more"));
  if (shape.top_k > shape.experts / shape.groups * shape.top_groups)
    keys.Refuse("topk_group", absl::StrCat("so few groups do not hold a token's ", shape.top_k, " experts"));
}

void DescribeGlm4Moe(ConfigKeys& keys, ModelConfig& model) {
  Decoder decoder = ReadDecoder(keys, model);
  AttentionSpec& attention = decoder.attention;
  attention.residual.in.has_bias = keys.Switch("attention_bias");
  if (keys.Switch("use_qk_norm")) {
    attention.query_norm = decoder.NormNamed("self_attn.q_norm");
    attention.key_norm = decoder.NormNamed("self_attn.k_norm");
  }
  attention.rope = RopeOfKeys(keys, GatherRopeKeys(keys), attention.head_dim, /*may_be_partial=*/true);

  MoeSpec& moe = ReadExperts(keys, {"n_routed_experts", 128, "moe_intermediate_size"}, decoder);
  ReadGlmRouter(keys, moe.router);
  moe.shared =
      SharedExpert(decoder, "mlp.shared_experts",
                   moe.expert.width * keys.Size("n_shared_experts", kMaxMlpWidth / moe.expert.width, 1));
  for (int block = 0; block < std::min(decoder.blocks, keys.Integer("first_k_dense_replace", 1)); ++block)
    decoder.dense_blocks.insert(block);
  // The block for multi-token prediction follows the last. transformers does not run it either.
  model.naming.passed_prefixes = {absl::StrCat(model.naming.block_prefix, decoder.blocks, ".")};
  if (keys.Integer("num_nextn_predict_layers", 1) == 0) model.naming.passed_prefixes.clear();
  decoder.Stack(model);
}

nlohmann::json Glm(const nlohmann::json::object_t& keys) {
  return With({{"head_dim", 128}, {"attention_bias", true}, {"rope_theta", 1e6}, {"pad_token_id", 151329}},
              keys);
}

}  // namespace

Family Glm4MoeFamily() {
  return {"glm4_moe",
          "Glm4MoeForCausalLM",
          With(Sizes(151552, 4096, 46, 96, 8, 10944, 131072), nlohmann::json::parse(R"({
              "rms_norm_eps": 1e-5, "rope_theta": 1e4, "partial_rotary_factor": 0.5,
              "moe_intermediate_size": 1408, "num_experts_per_tok": 8, "norm_topk_prob": true})")),
          DescribeGlm4Moe,
          {{"glm-4.5-air", Glm({{"n_routed_experts", 128}})},
           {"glm-4.5", Glm(With(Sizes(151552, 5120, 92, 96, 8, 12288, 131072), nlohmann::json::parse(R"({
                "n_routed_experts": 160, "moe_intermediate_size": 1536, "routed_scaling_factor": 2.5,
                "first_k_dense_replace": 3, "use_qk_norm": true})")))}}};
}

}  // namespace eagerpipe
