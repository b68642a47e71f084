#include "runtime/machine_costs.h"

#include <nlohmann/json.hpp>

#include "models/key_reader.h"
#include "models/parameter_table.h"

namespace eagerpipe {
namespace {

constexpr int kCostsVersion = 1;
constexpr std::array kLayerKindNames = {"embedding", "attention", "mlp", "head"};
constexpr std::array kCostFields = {std::pair("forward_ms", &StageCost::forward),
                                    std::pair("input_grad_ms", &StageCost::input_grad),
                                    std::pair("weight_grad_ms", &StageCost::weight_grad),
                                    std::pair("merge_saving_ms", &StageCost::merge_saving)};

// What a layer's time depends on, the device aside.
std::string DescribeWork(const RunSpec& spec) {
  const ModelConfig& model = spec.model;
  return absl::StrFormat(
      "%d x %d tokens, hidden %d, heads %d/%d x %d, MLP %d, vocabulary %d, %d-bit products%s",
      spec.micro_batch_size, spec.seq, model.hidden, model.heads, model.kv_heads, model.head_dim,
      model.mlp_width(), model.vocabulary, spec.fp8 ? 8 : 8 * SizeOf(spec.dtype),
      spec.tensor_ranks > 1 ? absl::StrFormat(", on %d tensor ranks", spec.tensor_ranks) : "");
}

}  // namespace

StagingCosts::StagingCosts(const RunSpec& spec, const MachineCosts& machine)
    : spec_(spec),
      machine_(machine),
      layer_parameters_(spec.model.layers()),
      layer_gradients_(spec.model.layers()) {
  for (const ParameterSpec& parameter : ParameterTable(spec.model)) {
    const int64_t size = parameter.rows * parameter.cols / spec.tensor_ranks;
    layer_gradients_[parameter.layer] += size;
    if (!parameter.is_tied_copy) layer_parameters_[parameter.layer] += size;
  }
}

StageCost StagingCosts::OfLayer(int layer, bool recompute) const {
  const StageCost& cost = machine_.layers[static_cast<int>(KindOfLayer(spec_.model, layer))];
  constexpr double kShareRunAgain = 0.75;  // the output projection is not
  return recompute
             ? StageCost{cost.forward, kShareRunAgain * cost.forward + cost.input_grad + cost.weight_grad, 0}
             : cost;
}

std::vector<double> StagingCosts::LayerTimes(bool recompute) const {
  std::vector<double> times(spec_.model.layers());
  for (int layer = 0; layer < std::ssize(times); ++layer) times[layer] = OfLayer(layer, recompute).total();
  return times;
}

Costs StagingCosts::Of(const Staging& staging) const {
  // A buffered message crosses PCIe in a kernel at each end, which compute has to make way for.
  constexpr double kKernelBytesPerMillisecond = 30e6;
  const double per_message = spec_.link_buffers_messages
                                 ? static_cast<double>(spec_.message_bytes()) / kKernelBytesPerMillisecond
                                 : 0;
  const double update_and_gather =
      machine_.update_per_parameter / spec_.replicas +
      (spec_.replicas > 1 ? machine_.replicas_per_byte * static_cast<double>(SizeOf(spec_.dtype)) : 0);
  Costs costs{.latency = machine_.latency, .updates = std::vector<double>(spec_.ranks)};
  for (int stage = 0; stage < staging.stages(); ++stage) {
    const int rank = staging.stage_rank[stage];
    StageCost& cost = costs.stages.emplace_back(StageCost{0, 0, 0});
    for (int layer = staging.cuts[stage]; layer < staging.cuts[stage + 1]; ++layer) {
      cost += OfLayer(layer, staging.recompute[stage]);
      costs.updates[rank] += update_and_gather * static_cast<double>(layer_parameters_[layer]);
    }
    if (spec_.replicas > 1) {
      std::vector<double>& sums = costs.sums.emplace_back();
      for (int layer = staging.cuts[stage + 1] - 1; layer >= staging.cuts[stage]; --layer)
        sums.push_back(machine_.replicas_per_byte *
                       static_cast<double>(layer_gradients_[layer] * SizeOf(DType::kF32)));
    }
    for (const int other : {stage - 1, stage + 1}) {
      if (other >= 0 && other < staging.stages() && staging.stage_rank[other] != rank)
        cost += {per_message, per_message, 0};
    }
  }
  return costs;
}

nlohmann::ordered_json CostsToJson(const MachineCosts& costs, const RunSpec& spec) {
  nlohmann::ordered_json json = {{"version", kCostsVersion},
                                 {"work", DescribeWork(spec)},
                                 {"latency_ms", costs.latency},
                                 {"update_ms_per_parameter", costs.update_per_parameter},
                                 {"idle_speedup", costs.idle_speedup}};
  if (spec.replicas > 1) json["replicas_ms_per_byte"] = costs.replicas_per_byte;
  for (size_t kind = 0; kind < kLayerKindNames.size(); ++kind) {
    for (const auto& [key, field] : kCostFields) json[kLayerKindNames[kind]][key] = costs.layers[kind].*field;
  }
  return json;
}

absl::StatusOr<MachineCosts> CostsFromJson(const nlohmann::json& json, const RunSpec& spec) {
  absl::Status status;
  KeyReader keys(json, status);
  if (keys.Integer("version", 0) != kCostsVersion)
    keys.Refuse("version", "this release reads costs of version 1");
  if (keys.Typed<std::string>("work", "") != DescribeWork(spec))
    keys.Refuse("work", "this plan is for " + DescribeWork(spec));
  const auto time = [](KeyReader& reader, const char* key) {
    const double value = reader.Number(key, {});
    if (value < 0 || value > 1e12) reader.Refuse(key, "a time is from 0 to 1e12");
    return value;
  };
  MachineCosts costs{.latency = time(keys, "latency_ms"),
                     .update_per_parameter = time(keys, "update_ms_per_parameter"),
                     .replicas_per_byte = spec.replicas > 1 ? time(keys, "replicas_ms_per_byte") : 0,
                     .idle_speedup = time(keys, "idle_speedup")};
  for (size_t kind = 0; kind < kLayerKindNames.size(); ++kind) {
    const nlohmann::json object = keys.Typed(kLayerKindNames[kind], nlohmann::json::object());
    KeyReader layer(object, status);
    StageCost& cost = costs.layers[kind];
    for (const auto& [key, field] : kCostFields) cost.*field = time(layer, key);
    if (cost.merge_saving > cost.weight_grad)
      layer.Refuse("merge_saving_ms", "it cannot exceed weight_grad_ms");
  }
  EP_RETURN_IF_ERROR(status);
  return costs;
}

}  // namespace eagerpipe
