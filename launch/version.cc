#include "launch/version.h"

namespace eagerpipe {

std::string VersionText() { return "eagerpipe " EAGERPIPE_VERSION "\n"; }

}  // namespace eagerpipe
