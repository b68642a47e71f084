#pragma once

#include <optional>
#include <string>

#include "models/layers/parameter_list.h"
#include "models/layers/projections.h"

namespace eagerpipe {

// Nothing for an MLP without a gate.
std::optional<GateActivation> GateOf(const MlpSpec& spec);

// An MLP between its norms: a layer's own, or a shared expert. `prefix` starts the roles of its parameters.
class MlpBranch : public Projections {
 public:
  static ProjectionRoles RolesOf(const MlpSpec& spec, const std::string& prefix = "");
  static void DeclareParameters(const MlpSpec& spec, const std::string& prefix, int hidden,
                                ParameterList& list);
  static LayerWork DeclareWork(const MlpSpec& spec, const std::string& prefix, const WorkInputs& inputs);

  MlpBranch(const MlpSpec& spec, const std::string& prefix, const ModelContext& context, int layer)
      : Projections(spec.residual, RolesOf(spec, prefix), context, layer), gate_(GateOf(spec)) {}

 private:
  bool BackwardReadsMixed() const override { return false; }
  void MixerForward(const Pass& pass, Tensor up, const Operand& out) override;
  void MixerBackward(const Pass& pass, const Operand& up, Tensor plain, Tensor out, Tensor dout) override;

  std::optional<GateActivation> gate_;
};

}  // namespace eagerpipe
