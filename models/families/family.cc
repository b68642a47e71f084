#include "models/families/family.h"

namespace eagerpipe {

int ConfigKeys::Size(const char* key, int limit, std::optional<int> otherwise) {
  if (!Has(key) && !otherwise) Refuse(key, "it must be a number");
  const int value = Integer(key, otherwise.value_or(1));
  if (value >= 1 && value <= limit) return value;
  Fail(Invalid("%s is %d; it must be from 1 to %d", key, value, limit));
  return 1;
}

double ConfigKeys::Positive(const char* key, std::optional<double> otherwise) {
  const double value = Number(key, otherwise);
  if (value > 0) return value;
  Fail(Invalid("%s is %g; it must be positive", key, value));
  return 1;
}

nlohmann::json Sizes(int vocabulary, int hidden, int blocks, int heads, int kv_heads, int ffn,
                     int positions) {
  return {{"vocab_size", vocabulary},
          {"hidden_size", hidden},
          {"num_hidden_layers", blocks},
          {"num_attention_heads", heads},
          {"num_key_value_heads", kv_heads},
          {"intermediate_size", ffn},
          {"max_position_embeddings", positions}};
}

nlohmann::json With(nlohmann::json keys, const nlohmann::json::object_t& more) {
  for (const auto& [key, value] : more) keys[key] = value;
  return keys;
}

}  // namespace eagerpipe
