#include "runtime/engine/communicators.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "runtime/base/status.h"
#include "runtime/engine/executor.h"

namespace eagerpipe {
namespace {

constexpr int64_t kTimedBytes = 16 << 20;

std::set<Route> AllRoutes(const ExecutionPlan& execution, const Members& pipeline) {
  std::set<Route> routes;
  for (const Plan& plan : execution.plans) routes.merge(RoutesOf(plan, pipeline));
  return routes;
}

absl::Status CheckSameRun(const RunSpec& spec, const ExecutionPlan& execution, Peers& peers) {
  std::string run = absl::StrCat(Serialize(spec.model), " ", spec.message_bytes(), " ",
                                 absl::StrJoin(execution.staging.cuts, ","));
  for (const Plan& plan : execution.plans) run += Serialize(plan);
  const std::vector<std::string> hashes =
      peers.Gather(absl::StrCat(XXH64(run.data(), run.size(), 0)), "while starting");
  const auto other = std::ranges::find_if(hashes, [&](const std::string& hash) { return hash != hashes[0]; });
  if (other == hashes.end()) return absl::OkStatus();
  return Invalid(
      "ranks 0 and %d have different models or plans; give all ranks the same files and the same build",
      other - hashes.begin());
}

}  // namespace

Communicators::Communicators(const RunSpec& spec, Transport transport, Peers& peers, Device& device)
    : grid_(spec.grid()),
      transport_(std::move(transport)),
      peers_(peers),
      device_(device),
      links_(peers, device, transport_, spec.message_bytes()) {
  int64_t largest_gradient = 0;
  for (const ParameterSpec& parameter : ParameterTable(spec.model))
    largest_gradient = std::max(largest_gradient, parameter.rows * parameter.cols * SizeOf(DType::kF32));
  for (const auto& [kind, bytes] :
       {std::pair(GroupKind::kTensorParallel, spec.message_bytes() * grid_.tp_size),
        {GroupKind::kDataParallel, largest_gradient / grid_.tp_size}}) {
    const int members = EndOf(kind).members.count;
    // NCCL picks the order of a reduction from the wiring and the size, which matters with more than two
    // terms.
    if (members > 1)
      ConnectGroup(kind, spec.deterministic && members > 2 ? StagedTransport() : transport_, bytes);
  }
}

CollectiveEnd Communicators::EndOf(GroupKind kind) const {
  const bool is_tensor = kind == GroupKind::kTensorParallel;
  return {peers_, device_, is_tensor ? grid_.TpGroupOf(peers_.rank()) : grid_.DpGroupOf(peers_.rank()),
          /*beside_compute=*/!is_tensor};
}

std::string Communicators::NameOf(GroupKind kind) const {
  return absl::StrCat(
      kind == GroupKind::kTensorParallel ? "the tensor-parallel group of " : "the data-parallel group of ",
      Describe(EndOf(kind).members));
}

void Communicators::ConnectGroup(GroupKind kind, const Transport& transport, int64_t largest_bytes) {
  peers_.watchdog().Report("while connecting " + NameOf(kind));
  auto connected = transport.connect_collectives(EndOf(kind));
  DieIfError(WithContext(NameOf(kind), connected.status()));
  groups_[static_cast<int>(kind)] = *std::move(connected);
  if (!group(kind)->BlocksDevice()) {
    Prove(kind, std::min(largest_bytes, kTimedBytes));
    return;
  }
  // NCCL picks an algorithm by size, and takes that algorithm's buffers on its first use.
  constexpr int64_t kLargestProved = 128 << 20, kStep = 16;
  for (int64_t bytes = std::min(largest_bytes, kLargestProved); bytes > 0; bytes /= kStep) Prove(kind, bytes);
}

Seconds Communicators::Prove(GroupKind kind, int64_t bytes) {
  const absl::StatusOr<Seconds> taken = ProveCollectives(EndOf(kind), *group(kind), bytes);
  DieIfError(WithContext(NameOf(kind), taken.status()));
  return *taken;
}

Seconds Communicators::TimeAllGather(GroupKind kind) { return Prove(kind, kTimedBytes); }

absl::StatusOr<bool> Communicators::Connect(const RunSpec& spec, const ExecutionPlan& execution) {
  EP_RETURN_IF_ERROR(CheckSameRun(spec, execution, peers_));
  return links_.Connect(AllRoutes(execution, grid_.PipelineOf(peers_.rank())));
}

int StreamsOverNccl(const RunSpec& spec, const ExecutionPlan& execution) {
  constexpr int kOfACommunicator = 2;
  std::vector<int> links(spec.pp_size);
  for (const Route& route : AllRoutes(execution, {.count = spec.pp_size})) {
    ++links[route.from];
    ++links[route.to];
  }
  // Each link has a stream, and so have the gradient reductions. Tensor-parallel collectives run on the
  // compute stream.
  return 1 + (std::ranges::max(links) + (spec.dp_size > 1 ? 1 : 0)) * (1 + kOfACommunicator) +
         (spec.tp_size > 1 ? kOfACommunicator : 0);
}

}  // namespace eagerpipe
