#include "models/residual_layer.h"

namespace eagerpipe {
namespace {

class MlpLayer final : public ResidualLayer {
 public:
  using ResidualLayer::ResidualLayer;

 private:
  void CoreForward(const Pass& pass, Tensor gate_up, Tensor out) override { pass.ops.SwiGlu(out, gate_up); }

  void CoreBackward(const Pass& pass, Tensor gate_up, Tensor /*out*/, Tensor dout) override {
    pass.ops.SwiGluBackward(gate_up, dout);
  }
};

}  // namespace

std::unique_ptr<Layer> CreateMlp(const ModelContext& context, int layer) {
  return std::make_unique<MlpLayer>(context, layer);
}

}  // namespace eagerpipe
