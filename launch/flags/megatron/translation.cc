#include "launch/flags/megatron/translation.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "launch/flags/flag_parser.h"
#include "launch/flags/flag_table.h"
#include "launch/flags/megatron/shape_options.h"
#include "launch/flags/model_options.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace eagerpipe {
namespace {

class Translation {
 public:
  Translation(Command command, const ForeignFlags& foreign, Settings& settings)
      : command_(command), foreign_(foreign), settings_(settings), is_pasted_(settings.num_layers) {
    for (const auto& [name, value] : foreign) no_effect_.insert(name);
  }

  // Each step may use what those before it have set.
  std::vector<std::string> Run(std::optional<int> ranks) && {
    TranslateSpellings();
    TranslateGrid(ranks);
    TranslateShape();
    TranslateVirtualStages(ranks);
    if (is_pasted_) TakeDefaults(ranks);
    TranslateSamples();
    TranslateValidation();

    for (const Flag& flag : MegatronFlags()) settings_.given.erase(flag.name);
    static_cast<MegatronSettings&>(settings_) = {};
    settings_.notice = Notice();
    return std::move(problems_);
  }

 private:
  static const Flag& Ours(const std::string& name) {
    const std::vector<const Flag*> flags = FlagsOf(kTrain);
    return **std::ranges::find(flags, name, &Flag::name);
  }

  void Check(const absl::Status& status) {
    if (!status.ok()) problems_.emplace_back(status.message());
  }

  // Sets our flag `name` to what Megatron-LM's `source` means.
  void Assign(const char* source, const char* name, const absl::AlphaNum& value) {
    const Flag& flag = Ours(name);
    const std::optional<FlagValue> before =
        settings_.given.contains(name) ? flag.Get(settings_) : std::nullopt;
    Check(WithContext(absl::StrCat("--", source), flag.Set(settings_, std::string(value.Piece()))));
    if (before && before != flag.Get(settings_)) {
      Check(Invalid("--%s means --%s %s, but that is given as %s; leave one out", source, name, value.Piece(),
                    ToString(*before)));
    }
  }

  void Default(const char* name, const absl::AlphaNum& value) {
    if (settings_.given.contains(name)) return;
    Check(Ours(name).Set(settings_, std::string(value.Piece())));
    defaults_.push_back(absl::StrCat("--", name, "=", value));
  }

  template <typename Value>
  void Drop(const char* name, std::optional<Value>& value) {
    if (settings_.given.erase(name) > 0) no_effect_.insert(name);
    value.reset();
  }

  void TranslateSpellings() {
    if (settings_.fp8_format) {
      Assign("fp8-format", "precision", "fp8");
    } else if (settings_.bf16 == true && settings_.precision != "fp8") {
      Assign("bf16", "precision", "bf16");
    }
    if (settings_.recompute_granularity == "full") {
      Assign("recompute-granularity", "recompute", "true");
    } else {
      Drop("recompute-granularity", settings_.recompute_granularity);
    }
    if (settings_.deterministic_mode == true) Assign("deterministic-mode", "deterministic", "true");
    if (settings_.no_overlap_p2p_communication == true)
      Assign("no-overlap-p2p-communication", "send-recv-overlap", "false");
    if (settings_.use_rotary_position_embeddings == true)
      Assign("use-rotary-position-embeddings", "position-embedding-type", "rope");
    if (const std::optional<double> minutes = settings_.distributed_timeout_minutes)
      Assign("distributed-timeout-minutes", "timeout-s", 60 * *minutes);
    if (settings_.lr_warmup_fraction && settings_.lr_warmup_iters == 0)  // its default
      Drop("lr-warmup-iters", settings_.lr_warmup_iters);
    if (settings_.train_data_path) {
      Assign("train-data-path", "data-path", *settings_.train_data_path);
      Assign("train-data-path", "split", "1");
    }
  }

  // There the pipeline's size is given and the data-parallel size follows; here it is the other way round.
  void TranslateGrid(std::optional<int> ranks) {
    const std::optional<int> pp = settings_.pipeline_model_parallel_size,
                             tp = settings_.tensor_model_parallel_size;
    const bool is_ours_to_choose = !is_pasted_ || command_ == kPlan || settings_.tensor_parallel_size ||
                                   settings_.schedule || settings_.layer_split;
    if (tp) Assign("tensor-model-parallel-size", "tensor-parallel-size", *tp);
    if (!ranks || (!pp && (settings_.data_parallel_size || (!tp && is_ours_to_choose)))) return;
    const int tp_size = settings_.tensor_parallel_size.value_or(1), copy = pp.value_or(1) * tp_size;
    if (*ranks % copy != 0) {
      Check(Invalid(
          "--pipeline-model-parallel-size %d x --tensor-model-parallel-size %d does not divide the run's %d "
          "rank%s; start a multiple of %d",
          pp.value_or(1), tp_size, *ranks, *ranks == 1 ? "" : "s", copy));
      return;
    }
    if (!pp && *ranks > copy) defaults_.emplace_back("--pipeline-model-parallel-size=1");
    Assign("pipeline-model-parallel-size", "data-parallel-size", *ranks / copy);
  }

  void TranslateShape() {
    if (settings_.group_query_attention == true) {
      Default("num-query-groups", 1);
    } else {
      Drop("num-query-groups", settings_.num_query_groups);
    }
    if (!settings_.model && HasShapeFlags(settings_)) Check(Ours("model").Set(settings_, kModelFromFlags));
    const bool builds = settings_.model == kModelFromFlags;
    if (!builds || settings_.vocab_size || settings_.padded_vocab_size) {
      Drop("vocab-file", settings_.vocab_file);
      Drop("tokenizer-model", settings_.tokenizer_model);
    }
    // Built here too, so that its faults join the one message.
    absl::Status status = builds ? CompleteShape(settings_) : absl::OkStatus();
    if (status.ok() && HasShapeFlags(settings_)) status = ResolveModel(settings_).status();
    Check(status);
  }

  void TranslateVirtualStages(std::optional<int> ranks) {
    const char* source = "num-virtual-stages-per-pipeline-rank";
    std::optional<int> stages = settings_.num_virtual_stages_per_pipeline_rank;
    if (const std::optional<int> blocks = settings_.num_layers_per_virtual_pipeline_stage) {
      Check(NotBoth(stages.has_value(), source, true, "num-layers-per-virtual-pipeline-stage"));
      source = "num-layers-per-virtual-pipeline-stage";
      if (!ranks || !problems_.empty()) return;
      const absl::StatusOr<ModelSource> model = ResolveModel(settings_);
      if (!model.ok()) return Check(model.status());
      const int layers = model->config.blocks() +
                         static_cast<int>(foreign_.count("account-for-embedding-in-pipeline-split") +
                                          foreign_.count("account-for-loss-in-pipeline-split"));
      const int pp = std::max(
          *ranks / settings_.data_parallel_size.value_or(1) / settings_.tensor_parallel_size.value_or(1), 1);
      if (layers % (pp * *blocks) != 0)
        return Check(
            Invalid("--%s %d x %d pipeline ranks does not divide %d layers", source, *blocks, pp, layers));
      stages = layers / (pp * *blocks);
    }
    if (stages.value_or(1) == 1) return;
    Assign(source, "stages-per-rank", *stages);
    if (!settings_.schedule && command_ != kBench) Assign(source, "schedule", "interleaved");
  }

  // Those that differ from ours.
  void TakeDefaults(std::optional<int> ranks) {
    constexpr int kAllCheckpoints = 1'000'000;
    if (settings_.device != "cpu") Default("precision", "fp32");
    if (!settings_.micro_batches && ranks) {
      const int copies = settings_.data_parallel_size.value_or(
          std::max(*ranks / settings_.tensor_parallel_size.value_or(1), 1));
      Default("global-batch-size", int64_t{settings_.micro_batch_size} * copies);
    }
    const bool has_data = settings_.data_path || (settings_.mock_data && settings_.eval_iters);
    if (has_data && !settings_.valid_data_path && !settings_.split) {
      Default("split", "969,30,1");
      settings_.given_directly.insert("split");  // so that eval takes it for this data
    }
    if (command_ == kEval) return;
    Default("weight-decay", 0.01);
    Default("adam-beta2", 0.999);
    Default("lr-decay-style", "linear");
    Default("min-lr", 0);
    if (settings_.num_experts) Default("moe-aux-loss-coeff", 0);
    if (!settings_.save) Drop("save-interval", settings_.save_interval);
    if (settings_.save_interval) Default("keep-checkpoints", kAllCheckpoints);
  }

  void TranslateSamples() {
    const auto in_steps = [&](const char* source, std::optional<int64_t> samples, const char* name,
                              bool rounds) {
      if (samples.value_or(0) == 0) return;
      if (!settings_.global_batch_size && !settings_.micro_batches)
        return Check(Invalid("--%s needs --global-batch-size", source));
      const int64_t batch = settings_.global_batch_size
                                ? *settings_.global_batch_size
                                : int64_t{*settings_.micro_batches} * settings_.micro_batch_size *
                                      settings_.data_parallel_size.value_or(1);
      if (!rounds && *samples < batch)
        return Check(Invalid("--%s %d is less than a step's %d samples", source, *samples, batch));
      Assign(source, name, rounds ? std::max<int64_t>((*samples + batch / 2) / batch, 1) : *samples / batch);
    };
    in_steps("train-samples", settings_.train_samples, "train-iters", /*rounds=*/false);
    in_steps("lr-decay-samples", settings_.lr_decay_samples, "lr-decay-iters", /*rounds=*/true);
    in_steps("lr-warmup-samples", settings_.lr_warmup_samples, "lr-warmup-iters", /*rounds=*/true);
    in_steps("lr-wsd-decay-samples", settings_.lr_wsd_decay_samples, "lr-wsd-decay-iters", /*rounds=*/true);
  }

  // Its scripts turn validation off with --eval-iters 0 or an empty share, and leave the other flags in.
  void TranslateValidation() {
    const bool is_off = settings_.eval_iters == 0;
    if (!is_pasted_ && !is_off) return;
    // Its example of Llama 3 passes the quotes on.
    const std::vector<std::string> words =
        absl::StrSplit(settings_.split.value_or("1"), absl::ByAnyChar(",/'\" "), absl::SkipEmpty());
    std::vector<double> shares(std::max<size_t>(words.size(), 3));
    for (size_t i = 0; i < words.size(); ++i) {
      if (!absl::SimpleAtod(words[i], &shares[i]) || shares[i] < 0) return;  // opening the data refuses it
    }
    if (is_off) {
      shares[2] += std::exchange(shares[1], 0);
      Drop("valid-data-path", settings_.valid_data_path);
    }
    if (settings_.split || is_off) {
      settings_.split =
          absl::StrJoin(shares, ",", [](std::string* text, double share) { *text += ToString(share); });
    }
    if (shares[1] > 0 || settings_.valid_data_path) {
      if (command_ == kTrain) Default("eval-interval", 1000);
    } else if (is_off || command_ != kEval) {
      if (is_off) settings_.given.erase("eval-iters");
      Drop("eval-iters", settings_.eval_iters);
      Drop("eval-interval", settings_.eval_interval);
    }
  }

  // Where a flag that is left out means something that we lack.
  std::vector<std::string> Departures() const {
    std::vector<std::string> departures;
    if (!is_pasted_ || command_ != kTrain) return departures;
    if (!foreign_.contains("attention-dropout") || !foreign_.contains("hidden-dropout"))
      departures.emplace_back("there is no dropout, where its default is 0.1");
    if (settings_.lr_decay_style == "wsd" && !foreign_.contains("lr-wsd-decay-style"))
      departures.emplace_back("wsd decays in a line, where its default is exponential");
    if (settings_.reset_attention_mask == true && settings_.position_embedding_type != "rope" &&
        !foreign_.contains("reset-position-ids"))
      departures.emplace_back("--reset-attention-mask also restarts the positions");
    return departures;
  }

  std::string Notice() const {
    constexpr int kIndent = 10;
    std::string text;
    const auto add = [&](const char* opening, const std::string& list) {
      if (!list.empty()) text += Wrap(opening + list, kIndent);
    };
    add("These have no effect here: --", absl::StrJoin(no_effect_, " --"));
    add("Its defaults apply: ", absl::StrJoin(defaults_, " "));
    add("Unlike in Megatron-LM, ", absl::StrJoin(Departures(), "; "));
    const std::string label = "Megatron";
    return text.empty() ? text : text.replace(0, label.size(), label);
  }

  Command command_;
  const ForeignFlags& foreign_;
  Settings& settings_;
  bool is_pasted_;  // every command line of Megatron-LM has --num-layers, and no other needs it
  std::set<std::string> no_effect_;
  std::vector<std::string> defaults_, problems_;
};

}  // namespace

std::vector<std::string> TranslateMegatronFlags(Command command, int ranks, const ForeignFlags& foreign,
                                                Settings& settings) {
  return Translation(command, foreign, settings).Run(command == kPlan ? settings.ranks : ranks);
}

}  // namespace eagerpipe
