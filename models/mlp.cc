#include "models/residual_layer.h"

namespace eagerpipe {
namespace {

class MlpLayer final : public ResidualLayer {
 public:
  using ResidualLayer::ResidualLayer;

 private:
  bool BackwardReadsCore() const override { return false; }

  void CoreForward(const Pass& pass, Tensor wide, const Operand& out) override {
    context().config.is_gpt2() ? pass.ops.Gelu(out, wide) : pass.ops.SwiGlu(out, wide);
  }

  void CoreBackward(const Pass& pass, const Operand& wide, Tensor /*plain*/, Tensor /*out*/,
                    Tensor dout) override {
    context().config.is_gpt2() ? pass.ops.GeluBackward(wide, dout, in_bias_grad(), pass.accumulate)
                               : pass.ops.SwiGluBackward(wide, dout);
  }
};

}  // namespace

std::unique_ptr<Layer> CreateMlp(const ModelContext& context, int layer) {
  return std::make_unique<MlpLayer>(context, layer);
}

}  // namespace eagerpipe
