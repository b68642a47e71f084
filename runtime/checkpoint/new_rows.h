#pragma once

#include <functional>
#include <span>
#include <vector>

#include "models/params/sharding.h"
#include "runtime/engine/host_copy.h"

// The rows of tokens that were added to a vocabulary. They start as the mean of the others, which moves the
// model's predictions least.
namespace eagerpipe {

// `read` gives one of the `rows` rows.
std::vector<float> MeanRow(int64_t rows, int64_t cols,
                           const std::function<void(int64_t row, std::span<float> values)>& read);

// `tensor` holds `region`. Its rows from `old_rows` on become `row()`, which is called only if there are any.
void FillNewRows(Tensor tensor, const Region& region, int64_t old_rows,
                 const std::function<std::vector<float>()>& row, HostCopier& copier);

}  // namespace eagerpipe
