#include "models/params/parameter_spec.h"

namespace eagerpipe {

std::vector<int64_t> HfShape(const ParameterSpec& spec, const HfPart& part) {
  if (spec.is_vector) return {part.rows};
  return part.transposed ? std::vector{spec.cols, part.rows} : std::vector{part.rows, spec.cols};
}

}  // namespace eagerpipe
