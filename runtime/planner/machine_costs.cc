#include "runtime/planner/machine_costs.h"

#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "models/layers/declaration.h"
#include "models/layers/tuning.h"
#include "runtime/base/key_reader.h"

namespace eagerpipe {
namespace {

constexpr int kCostsVersion = 1;
constexpr std::array kCostFields = {std::pair("forward_ms", &StageCost::forward),
                                    std::pair("input_grad_ms", &StageCost::input_grad),
                                    std::pair("weight_grad_ms", &StageCost::weight_grad),
                                    std::pair("merge_saving_ms", &StageCost::merge_saving)};
// Only with slices.
constexpr std::array kGrowthFields = {std::pair("forward_growth_ms", &StageCost::forward_growth),
                                      std::pair("input_grad_growth_ms", &StageCost::input_grad_growth)};

// Roughly in proportion to its time, in a matmul's operations.
double Effort(const Work& work) {
  constexpr double kOfAttention = 1.3, kOfAnElement = 500;
  return work.matmul_flops + work.grouped_flops + kOfAttention * work.attention_flops +
         kOfAnElement * (work.moved_elements + work.permuted_elements);
}

// What the layers' times depend on, the device aside.
std::string DescribeWork(const RunSpec& spec) {
  std::vector<std::string> sizes;
  for (int index = 0; index < std::ssize(spec.model.specs); ++index) {
    const std::string text =
        WorkOfLayer(spec.model, spec.micro_batch(), spec.model.FirstLayerWith(index)).sizes;
    if (std::ranges::find(sizes, text) == sizes.end()) sizes.push_back(text);
  }
  if (spec.model.tuning.is_partial()) sizes.push_back("training " + DescribeTuning(spec.model));
  return absl::StrFormat("%d x %d tokens%s, %s, %d-bit products%s", spec.micro_batch_size, spec.seq,
                         spec.slices > 1 ? absl::StrFormat(" in %d slices", spec.slices) : "",
                         absl::StrJoin(sizes, ", "), spec.fp8 ? 8 : 8 * SizeOf(spec.dtype),
                         spec.tp_size > 1 ? absl::StrFormat(", on %d tensor ranks", spec.tp_size) : "");
}

// A key for each spec: its kind, and from the second of a kind on a number, as in "attention_2".
std::vector<std::string> KeysOfSpecs(const ModelConfig& model) {
  std::map<std::string, int> counts;
  std::vector<std::string> keys;
  for (const LayerSpec& spec : model.specs) {
    const std::string kind = TraitsOf(model, spec).kind;
    keys.push_back(++counts[kind] == 1 ? kind : absl::StrCat(kind, "_", counts[kind]));
  }
  return keys;
}

}  // namespace

StagingCosts::StagingCosts(const RunSpec& spec, const MachineCosts& machine)
    : spec_(spec),
      machine_(machine),
      layer_parameters_(spec.model.layers()),
      layer_gradients_(spec.model.layers()) {
  for (int index = 0; index < std::ssize(spec.model.specs); ++index) {
    LayerWork work = WorkOfLayer(spec.model, spec.micro_batch(), spec.model.FirstLayerWith(index));
    const double forward = std::max(Effort(work.forward), 1.0), all = Effort(work.recompute);
    work.recompute.attention_flops = 0;
    recomputed_shares_.push_back({0, Effort(work.recompute) / forward, all / forward});
  }
  for (const ParameterSpec& parameter : ParameterTable(spec.model)) {
    if (!parameter.trains) continue;
    const int64_t size = parameter.rows * parameter.cols / spec.tp_size;
    layer_gradients_[parameter.layer] += size;
    if (!parameter.alias_of) layer_parameters_[parameter.layer] += size;
  }
}

StageCost StagingCosts::OfLayer(int layer, Recompute recompute) const {
  const int spec = spec_.model.spec_of_layer[layer];
  StageCost cost = machine_.layers[spec];
  if (recompute == Recompute::kNothing) return cost;
  const double share = recomputed_shares_[spec][static_cast<int>(recompute)];
  cost.input_grad = share * cost.forward + cost.input_grad + cost.weight_grad;
  cost.weight_grad = cost.merge_saving = 0;
  if (recompute == Recompute::kAll && share > 0) cost.input_grad_growth += cost.forward_growth;
  return cost;
}

std::vector<double> StagingCosts::LayerTimes(Recompute recompute) const {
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
      machine_.update_per_parameter / spec_.dp_size +
      (spec_.dp_size > 1 ? machine_.dp_ms_per_byte * static_cast<double>(SizeOf(spec_.dtype)) : 0);
  Costs costs{.latency = machine_.latency, .updates = std::vector<double>(spec_.pp_size)};
  for (int stage = 0; stage < staging.stages(); ++stage) {
    const int rank = staging.stage_rank[stage];
    StageCost& cost = costs.stages.emplace_back(StageCost{0, 0, 0});
    for (int layer = staging.cuts[stage]; layer < staging.cuts[stage + 1]; ++layer) {
      cost += OfLayer(layer, staging.recompute[stage]);
      costs.updates[rank] += update_and_gather * static_cast<double>(layer_parameters_[layer]);
    }
    if (spec_.dp_size > 1) {
      std::vector<double>& grad_reduces = costs.grad_reduces.emplace_back();
      for (int layer = staging.cuts[stage + 1] - 1; layer >= staging.cuts[stage]; --layer)
        grad_reduces.push_back(machine_.dp_ms_per_byte *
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
  if (spec.dp_size > 1) json["replicas_ms_per_byte"] = costs.dp_ms_per_byte;
  if (spec.slices > 1) json["sequence_slices"] = spec.slices;
  const std::vector<std::string> names = KeysOfSpecs(spec.model);
  for (size_t index = 0; index < names.size(); ++index) {
    for (const auto& [key, field] : kCostFields) json[names[index]][key] = costs.layers[index].*field;
    if (spec.slices == 1) continue;
    for (const auto& [key, field] : kGrowthFields) json[names[index]][key] = costs.layers[index].*field;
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
                     .dp_ms_per_byte = spec.dp_size > 1 ? time(keys, "replicas_ms_per_byte") : 0,
                     .idle_speedup = time(keys, "idle_speedup")};
  for (size_t index = 0; const std::string& name : KeysOfSpecs(spec.model)) {
    // Layers of one kind and one size may share an entry.
    const std::string kind = TraitsOf(spec.model, spec.model.specs[index++]).kind;
    const nlohmann::json object =
        keys.Typed((json.contains(name) ? name : kind).c_str(), nlohmann::json::object());
    KeyReader layer(object, status);
    StageCost& cost = costs.layers.emplace_back();
    for (const auto& [key, field] : kCostFields) cost.*field = time(layer, key);
    for (const auto& [key, field] : kGrowthFields) cost.*field = spec.slices > 1 ? time(layer, key) : 0;
    cost.LimitGrowth();
    if (cost.merge_saving > cost.weight_grad)
      layer.Refuse("merge_saving_ms", "it cannot exceed weight_grad_ms");
  }
  EP_RETURN_IF_ERROR(status);
  return costs;
}

absl::StatusOr<int> SlicesOfCosts(const nlohmann::json& json) {
  absl::Status status;
  KeyReader keys(json, status);
  const int64_t slices = keys.Integer("sequence_slices", 1);
  if (slices < 1 || slices > kMaxSlices)
    keys.Refuse("sequence_slices", absl::StrCat("it is from 1 to ", kMaxSlices));
  EP_RETURN_IF_ERROR(status);
  return static_cast<int>(slices);
}

}  // namespace eagerpipe
