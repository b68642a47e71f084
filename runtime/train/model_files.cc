#include "runtime/train/model_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/data_tokenizer.h"

namespace eagerpipe {
namespace {

absl::StatusOr<HfFiles> FilesAtStart(const Resume& resume, const RunInputs& inputs) {
  if (!resume.found()) return CollectHfFiles(*inputs.model_name, inputs.model, std::nullopt);
  ModelConfig saved = resume.manifest().model;
  saved.vocabulary = inputs.model.config.vocabulary;
  const bool adds_nothing =
      Serialize(saved) == Serialize(inputs.model.config) && resume.hf_files().HasTokenizer();
  if (!inputs.model_name || adds_nothing) return resume.hf_files();
  return CollectHfFiles(*inputs.model_name, inputs.model, resume.hf_files());
}

// The longest sequence that the weights will have been trained on, where that may be past the model's limit.
int LongestSequence(const Resume& resume, const Run& run, bool takes_steps) {
  const int now = takes_steps ? run.spec().seq : 0;
  if (!resume.found() || !resume.hf_files().texts.contains(kHfConfigFile)) return now;
  const ModelConfig& model = resume.manifest().model;
  const auto config = ParseJsonObject(resume.hf_files().texts.at(kHfConfigFile));
  const int earlier = config.ok() ? ParseHfConfig(*config).value_or(model).max_positions : 0;
  return std::max(now, earlier > model.max_positions ? earlier : 0);
}

}  // namespace

absl::StatusOr<HfFiles> ChooseHfFiles(const Resume& resume, const Run& run, bool takes_steps,
                                      std::vector<std::string>& notes) {
  EP_ASSIGN_OR_RETURN(HfFiles files, FilesAtStart(resume, run.inputs()));
  EP_ASSIGN_OR_RETURN(notes, TakeTokenizerOfData(run.dataset().files(), files));
  const RunSpec& spec = run.spec();
  const int longest = LongestSequence(resume, run, takes_steps);
  const auto fit = [&](nlohmann::json& config) {
    TakeYarnOf(config, spec.model);  // flags may add it to a checkpoint's model
    const ModelConfig before = ParseHfConfig(config).value_or(spec.model);
    if (spec.model.vocabulary != before.vocabulary) SetVocabulary(config, spec.model.vocabulary);
    if (longest > before.max_positions) RaiseMaxPositions(config, longest);
  };
  EP_RETURN_IF_ERROR(files.EditJson(kHfConfigFile, fit));
  if (TrainsVocabulary(spec.model)) return files;
  // A frozen embedding has no row for a padding token that the data's tokenizer adds.
  EP_RETURN_IF_ERROR(files.EditJson(kHfGenerationFile, [&](nlohmann::json& generation) {
    const nlohmann::json padding = generation.value("pad_token_id", nlohmann::json());
    if (padding.is_number() && padding >= spec.model.vocabulary) generation.erase("pad_token_id");
  }));
  return files;
}

}  // namespace eagerpipe
