#include "models/params/parameter_spec.h"

#include "models/params/names.h"

namespace eagerpipe {

std::string AdapterName(const HfPart& weight, char matrix) {
  return ParentOf(weight.name) + ".lora_" + matrix + ".weight";
}

std::vector<int64_t> HfShape(const ParameterSpec& spec, const HfPart& part) {
  if (spec.is_vector) return {part.rows};
  if (part.stacked > 0) return {part.stacked, part.rows / part.stacked, spec.cols};
  return part.transposed ? std::vector{spec.cols, part.rows} : std::vector{part.rows, spec.cols};
}

}  // namespace eagerpipe
