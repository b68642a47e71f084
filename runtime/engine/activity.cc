#include "runtime/engine/activity.h"

#include <cstdlib>

#include "absl/strings/str_cat.h"

namespace eagerpipe {

std::string ShortName(const Plan& plan, const Transfer& transfer) {
  const auto producer = [&] { return ToString(plan.ranks[transfer.from].jobs[transfer.send_after].job); };
  switch (transfer.payload) {
    case Payload::kActivation:
      return "activation " + producer();
    case Payload::kGradient:
      return "gradient " + producer();
    case Payload::kTiedWeight:
      return "tied weight";
    case Payload::kTiedGradient:
      return "tied gradient";
    case Payload::kGradReduce:
      return absl::StrCat("reduce ", producer(), ".", transfer.piece);
  }
  std::abort();
}

}  // namespace eagerpipe
