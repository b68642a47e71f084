#include "launch/model_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "kernels/device/status.h"
#include "models/json_file.h"
#include "runtime/checkpoint/data_tokenizer.h"

namespace eagerpipe {
namespace {

absl::StatusOr<HfFiles> FilesAtStart(const Settings& settings, const Resume& resume, const Run& run) {
  if (!resume.found()) return CollectHfFiles(*settings.model, run.model(), std::nullopt);
  ModelConfig saved = resume.manifest().model;
  saved.vocabulary = run.model().config.vocabulary;
  const bool adds_nothing =
      Serialize(saved) == Serialize(run.model().config) && resume.hf_files().HasTokenizer();
  if (!settings.model || adds_nothing) return resume.hf_files();
  return CollectHfFiles(*settings.model, run.model(), resume.hf_files());
}

// The longest sequence that the weights will have been trained on, where that may be past the model's limit.
int LongestSequence(const Settings& settings, const Resume& resume, const Run& run) {
  const int now = settings.train_iters == 0 ? 0 : run.spec().seq;
  if (!resume.found() || !resume.hf_files().texts.contains(kHfConfigFile)) return now;
  const ModelConfig& model = resume.manifest().model;
  const auto config = ParseJsonObject(resume.hf_files().texts.at(kHfConfigFile));
  const int earlier = config.ok() ? ParseHfConfig(*config).value_or(model).max_positions : 0;
  return std::max(now, earlier > model.max_positions ? earlier : 0);
}

}  // namespace

absl::StatusOr<HfFiles> ChooseHfFiles(const Settings& settings, const Resume& resume, const Run& run,
                                      std::vector<std::string>& notes) {
  EP_ASSIGN_OR_RETURN(HfFiles files, FilesAtStart(settings, resume, run));
  EP_ASSIGN_OR_RETURN(notes, TakeTokenizerOfData(run.dataset().files(), files));
  const RunSpec& spec = run.spec();
  const int longest = LongestSequence(settings, resume, run);
  // No RoPE formula that a run accepts reads max_position_embeddings, and GPT-2 refuses a longer sequence.
  const auto fit = [&](nlohmann::json& config) {
    const ModelConfig before = ParseHfConfig(config).value_or(spec.model);
    if (spec.model.vocabulary != before.vocabulary) config["vocab_size"] = spec.model.vocabulary;
    if (longest > before.max_positions) config["max_position_embeddings"] = longest;
  };
  EP_RETURN_IF_ERROR(files.EditJson(kHfConfigFile, fit));
  return files;
}

}  // namespace eagerpipe
