#include "runtime/profile/activity.h"

#include "absl/strings/str_cat.h"

namespace eagerpipe {

std::string ShortName(const Plan& plan, const Transfer& transfer) {
  if (transfer.payload == Payload::kTiedWeight) return "tied weight";
  if (transfer.payload == Payload::kTiedGradient) return "tied gradient";
  const std::string producer = ToString(plan.ranks[transfer.from].jobs[transfer.send_after].job);
  if (transfer.is_sum()) return absl::StrCat("sum ", producer, ".", transfer.piece);
  return (transfer.payload == Payload::kActivation ? "activation " : "gradient ") + producer;
}

}  // namespace eagerpipe
