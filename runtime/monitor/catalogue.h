#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "models/layers/declaration.h"
#include "runtime/engine/run_spec.h"
#include "runtime/monitor/reading.h"

namespace eagerpipe::monitor {

// Something that rows are about: an activation, one Hugging Face tensor of a parameter, one expert of a
// stacked tensor, or a layer's softmax or collectives.
struct Subject {
  std::string name;
  int layer = 0;
  std::vector<int64_t> shape;                  // of the whole; an activation's is one micro-batch's
  Region region;                               // where it lies in its parameter
  bool has_value = true, has_gradient = true;  // in memory
};

struct Feature {
  Kind kind;  // one of `kFeatureKinds`
  int subject;
};

// What a target can name.
struct Module {
  std::vector<std::string> names;  // ours, then Hugging Face's
  int input = kNone, output = kNone;
  std::vector<int> parameters;
  std::vector<Feature> features;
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
  // Its attention's or its router's, or kNone.
  int SoftmaxOf(int layer) const { return layers_[layer].softmax; }
  std::span<const int> PartsOf(int parameter) const { return parameters_[parameter].parts; }
  std::span<const Feature> FeaturesOfWeight(int parameter) const { return parameters_[parameter].features; }

  // The modules with their tensors and shapes, as JSON.
  std::string Listing() const;

 private:
  struct LayerSubjects {
    int subject = kNone, softmax = kNone;
    std::array<int, kHookPoints> activations = {kNone, kNone, kNone, kNone, kNone, kNone};
  };

  struct ParameterSubjects {
    std::vector<int> parts;
    std::vector<Feature> features;
  };

  int Add(Subject subject);
  void AddActivation(const RunSpec& spec, int layer, HookPoint point, std::string name, int64_t width);
  void AddLayer(const RunSpec& spec, int layer, const std::string& hf_name);
  void AddInnerModule(const RunSpec& spec, const ParameterSpec& parameter);
  void AddParameter(const RunSpec& spec, const ParameterSpec& parameter);
  std::vector<Feature> AddMatrices(int part, int64_t stacked);

  std::vector<Subject> subjects_;
  std::vector<Module> modules_;
  std::vector<LayerSubjects> layers_;
  std::vector<ParameterSubjects> parameters_;
};

}  // namespace eagerpipe::monitor
