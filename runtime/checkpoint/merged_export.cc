#include "runtime/checkpoint/merged_export.h"

#include "kernels/cpu/cpu_kernels.h"
#include "models/layers/tuning.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/peft_adapter.h"
#include "runtime/checkpoint/regions.h"

namespace eagerpipe {
namespace {

// The ranks' shards of the adapters meet in this folder, inside the export's.
constexpr const char* kAdapterStagingFolder = ".adapter.partial";

Tensor MatrixOf(std::vector<float>& values, int64_t rows) {
  return {reinterpret_cast<std::byte*>(values.data()), DType::kF32, rows, std::ssize(values) / rows};
}

void AddAdapter(const PeftAdapter& adapter, const HfPart& part, std::vector<float>& weight) {
  if (adapter.weights.Find(AdapterName(part, 'A')) == nullptr) return;
  std::vector<float> a = adapter.weights.Read({AdapterName(part, 'A')}),
                     b = adapter.weights.Read({AdapterName(part, 'B')});
  const Tuning& tuning = adapter.model.tuning;
  const Tensor sum = MatrixOf(weight, part.rows);
  cpu::Matmul(sum, MatrixOf(b, part.rows), MatrixOf(a, tuning.lora_rank),
              {.addend = sum, .scale = static_cast<float>(tuning.lora_scale())});
}

std::vector<float> RandomWeights(const ParameterSpec& spec, const Region& region, uint64_t seed) {
  std::vector<float> values(region.size());
  cpu::FillNormal(MatrixOf(values, region.rows), SeedOf(spec, seed), spec.init_mean, spec.init_stddev,
                  NumberingOf(spec, region));
  return values;
}

// Rank 0 writes the frozen weights, a tensor at a time.
absl::Status WriteWithFrozen(HfExport target, HfExport::Weights mine,
                             const std::optional<PeftAdapter>& adapter, int64_t step, Peers& peers) {
  const BaseModel& now = *target.base;
  if (const absl::Status status = now.CheckUnchanged(target.model, peers); !status.ok())
    return absl::FailedPreconditionError(status.message());
  const absl::StatusOr<std::optional<HfWeights>> base = now.Open(target.model);
  EP_RETURN_IF_ERROR(peers.Agree(base.status(), "while exporting"));
  if (*base) target.files.passed_through = (*base)->PassedThrough();
  const std::vector<ParameterSpec> table = ParameterTable(target.model);
  for (const ParameterSpec& spec : table) {
    if (spec.trains || spec.alias_of || peers.rank() != 0) continue;
    const std::vector<Region> regions = RegionsOfParts(spec);
    for (size_t i = 0; i < regions.size(); ++i) {
      const auto read = [&, &part = spec.parts[i], region = regions[i]] {
        std::vector<float> values = *base ? (*base)->Read(part) : RandomWeights(spec, region, now.seed);
        if (adapter && CanBeAdapted(spec)) AddAdapter(*adapter, part, values);
        return values;
      };
      mine.insert({spec.name, {regions[i], read}});
    }
  }
  return target.Write(mine, step, peers);
}

}  // namespace

absl::Status WriteExport(HfExport target, HfExport::Weights trained, int64_t step, Peers& peers) {
  if (!target.base || target.is_adapter) return target.Write(trained, step, peers);
  if (target.model.tuning.lora_rank == 0)
    return WriteWithFrozen(std::move(target), std::move(trained), {}, step, peers);

  HfExport staged = target;
  staged.folder /= kAdapterStagingFolder;
  staged.is_adapter = true;
  staged.dtype.reset();
  const auto remove_staged = [&] {
    return peers.Agree(peers.rank() == 0 ? RemoveAll(staged.folder) : absl::OkStatus(), "while exporting");
  };
  EP_RETURN_IF_ERROR(remove_staged());
  EP_RETURN_IF_ERROR(staged.Write(trained, step, peers));
  absl::StatusOr<std::optional<PeftAdapter>> adapter = std::optional<PeftAdapter>();
  if (peers.rank() == 0) adapter = PeftAdapter::Open(staged.folder, target.model);
  EP_RETURN_IF_ERROR(peers.Agree(adapter.status(), "while exporting"));
  if (const absl::Status status = WriteWithFrozen(std::move(target), {}, *adapter, step, peers); !status.ok())
    return {status.code(),
            absl::StrCat(status.message(), ". The adapter is whole, in ", staged.folder.string())};
  adapter = std::optional<PeftAdapter>();  // a network file system keeps a mapped file from being removed
  return remove_staged();
}

}  // namespace eagerpipe
