#pragma once

#include <map>
#include <memory>
#include <vector>

#include "runtime/engine/trainer.h"
#include "runtime/engine/watcher.h"
#include "runtime/monitor/sampler.h"
#include "runtime/monitor/weight_features.h"

namespace eagerpipe::monitor {

// Knows where each of a rank's tensors is whole during a step, and offers it to a sampler there.
class Recorder final : public Watcher {
 public:
  // Between steps. It has memory for any selection. The references outlive the result.
  static absl::StatusOr<std::unique_ptr<Recorder>> Create(const Catalogue& catalogue, const RunSpec& spec,
                                                          const ExecutionPlan& execution, Trainer& trainer,
                                                          Device& device, int rank);

  // As in `Sampler`, with what was measured of the step's weights.
  void BeginStep(const Selection* asked, const Selection* traced, std::vector<WeightFeature> weight_features);
  StepReadings Results() const;

  bool LooksInside(const Job& job) const override;
  void BeforePiece(int position, int piece) override;
  void See(HookPoint point, bool is_gradient, Tensor tensor, int64_t padding) override;
  void SeeAttention(const AttentionHead& head) override;
  void SeeRouterLogits(Tensor logits, int experts) override;
  void AfterPiece() override;
  void AfterJob(std::span<const Tensor> residuals) override;
  void AfterAllJobs() override;
  void BeforeUpdate(bool is_first) override;
  void StartOver() override { sampler_.StartOver(); }
  void AfterUpdate(const std::optional<SummaryFormula>& update) override;
  void AtCollective(CollectiveKind kind, std::span<const SharedTensor> tensors, bool has_run) override;

 private:
  Recorder(const Catalogue& catalogue, const RunSpec& spec, const ExecutionPlan& execution, Trainer& trainer,
           int rank, SummaryQueue queue, Memory entropies);

  void WarmUp(Stream& stream);
  Tensor Entropies(int64_t rows, int64_t cols) const { return {entropies_.get(), DType::kF32, rows, cols}; }
  bool WatchesSoftmax(Kind kind, int layer) const;
  void OfferEntropies(Kind kind, HookPoint after, Tensor entropies, Tensor largest = {});
  Key InJob(Kind kind, int layer, int place, bool backward) const;
  Key OutsideJobs(Kind kind, Period period, const Parameter& parameter) const;
  void OfferActivation(int layer, HookPoint point, bool is_gradient, const SummaryTask& task);
  void OfferMessage(int neighbour, int layer, HookPoint point, Tensor tensor);
  void OfferGradient(const Parameter& parameter, bool is_last_pass);
  void OfferUnreduced(const Key& key, const Parameter& parameter);
  void OfferExchanged(Period period, Exchange exchange, bool is_result, const ParameterView& view);
  void OfferTiedTransfers();
  void OfferMasters(Kind kind, Period period);
  void OfferOwn(Kind kind, Period period, const Parameter& parameter, Tensor x, Tensor y = {},
                const SummaryFormula& formula = {});
  bool IsPartialInTpGroup(const Parameter& parameter) const;
  bool IsReducedAsItIs(const Parameter& parameter) const;

  const Catalogue& catalogue_;
  const RunSpec& spec_;
  const Staging& staging_;
  const Parameters& parameters_;
  const OptimizerState& optimizer_state_;
  Ops& ops_;
  int pipeline_rank_;
  const std::vector<PlannedJob>& jobs_;
  Members alone_, tp_group_, stage_group_;
  std::map<int, std::vector<const Parameter*>>
      computed_;                        // by layer: those whose gradients this rank computes
  std::map<int, int> last_weight_job_;  // by stage
  Sampler sampler_;
  Memory entropies_;  // two FP32 values for each token of a micro-batch, which last until the next softmax
  std::vector<WeightFeature> weight_features_;

  int position_ = kNone, layer_ = kNone, calls_ = 0;  // of the piece that is being enqueued
  bool is_first_update_ = false;
};

}  // namespace eagerpipe::monitor
