#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "models/layers/declaration.h"
#include "runtime/engine/run_spec.h"

namespace eagerpipe::monitor {

// Something that rows are about: an activation, one Hugging Face tensor of a parameter, or a layer's
// collectives.
struct Subject {
  std::string name;
  int layer = 0;
  std::vector<int64_t> shape;                  // of the whole; an activation's is one micro-batch's
  Region region;                               // where it lies in its parameter
  bool has_value = true, has_gradient = true;  // in memory, for an activation
};

// What a target can name.
struct Module {
  std::vector<std::string> names;  // ours, then Hugging Face's
  int input = kNone, output = kNone;
  std::vector<int> parameters;
  bool is_inside_a_layer = false;
};

// All that can be watched in a model, under names and numbers that do not depend on the layout.
class Catalogue {
 public:
  Catalogue(const RunSpec& spec, const std::vector<ParameterSpec>& table);

  const std::vector<Subject>& subjects() const { return subjects_; }
  const std::vector<Module>& modules() const { return modules_; }

  // kNone if the layer has no such tensor.
  int Activation(int layer, HookPoint point) const {
    return layers_[layer].activations[static_cast<int>(point)];
  }
  int WholeLayer(int layer) const { return layers_[layer].subject; }
  const std::string& LayerName(int layer) const { return subjects_[WholeLayer(layer)].name; }
  std::span<const int> PartsOf(int parameter) const { return parts_[parameter]; }

  // The modules with their tensors and shapes, as JSON.
  std::string Listing() const;

 private:
  struct LayerSubjects {
    int subject = kNone;
    std::array<int, kHookPoints> activations = {kNone, kNone, kNone, kNone, kNone, kNone};
  };

  int Add(Subject subject);
  void AddActivation(const RunSpec& spec, int layer, HookPoint point, std::string name, int64_t width);
  void AddLayer(const RunSpec& spec, int layer, const ParameterSpec& first_matrix);
  void AddInnerModule(const RunSpec& spec, const ParameterSpec& parameter);
  void AddParameter(const ParameterSpec& parameter);

  std::vector<Subject> subjects_;
  std::vector<Module> modules_;
  std::vector<LayerSubjects> layers_;
  std::vector<std::vector<int>> parts_;  // by parameter
};

}  // namespace eagerpipe::monitor
