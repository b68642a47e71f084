#pragma once

#include <span>
#include <vector>

#include "models/params/parameters.h"
#include "runtime/monitor/selection.h"
#include "runtime/monitor/summary_queue.h"

namespace eagerpipe::monitor {

// A rank's part of a parameter's weight, gradient or moments. `regions` say what the tensors hold.
struct ParameterView {
  const Parameter& parameter;
  std::span<const LocalRegion> regions;
  Tensor x, y;
  SummaryFormula formula;
};

// The pieces of `regions`, which are in the order of their rows, that lie in the rows of `part`.
std::vector<LocalRegion> PiecesOf(const Region& part, std::span<const LocalRegion> regions);

// What gives `Reading::extra`: a number, plus the sum of any `terms`.
struct Extra {
  double value = 0;
  Tensor terms;
};

// Summarises, of the tensors that it is offered in a step, those that are selected.
class Sampler {
 public:
  // `catalogue` outlives this.
  Sampler(const Catalogue& catalogue, SummaryQueue queue) : catalogue_(catalogue), queue_(std::move(queue)) {}

  // Either may be null. They last until `EndStep`.
  void BeginStep(const Selection* asked, const Selection* traced);
  void StartOver() { BeginStep(asked_, traced_); }
  const Config& config() const { return (asked_ != nullptr ? asked_ : traced_)->config(); }

  bool IsAskedFor(Kind kind, int subject, const Members& holders) const;

  // `holders` are the ranks whose parts make the whole. Tensors stay as they are until `Launch`.
  void Offer(Key key, const Members& holders, const SummaryTask& task, const Extra& extra = {});
  void Offer(Key key, const Members& holders, const ParameterView& view);
  void Launch() { queue_.Launch(); }
  void EndStep() { queue_.Drain(); }

  // Once the stream has passed `EndStep`.
  StepReadings Results() const;

 private:
  struct Taken {
    Reading reading;
    int64_t place, place_of_terms;  // in the queue
  };

  bool IsWanted(const Key& key, const Members& holders) const;

  const Catalogue& catalogue_;
  SummaryQueue queue_;
  const Selection *asked_ = nullptr, *traced_ = nullptr;
  std::vector<Taken> taken_;
};

}  // namespace eagerpipe::monitor
