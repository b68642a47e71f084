#include <sysexits.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "launch/commands/commands.h"
#include "launch/console/console.h"
#include "launch/flags/flag_parser.h"
#include "launch/flags/help.h"
#include "launch/process/start_up.h"
#include "launch/process/version.h"
#include "launch/process/world.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"

namespace eagerpipe {
namespace {

struct CommandEntry {
  Command command;
  const char *name, *usage, *summary;
  absl::Status (*run)(const Settings&, Peers&);
};

constexpr std::array kCommands = {
    CommandEntry{kTrain, "train", "mpirun -np N eagerpipe train --model MODEL --data-path DATA [flags]",
                 "Train a model through a pipeline of N ranks", TrainCommand},
    CommandEntry{kEval, "eval", "mpirun -np N eagerpipe eval --model MODEL --data-path DATA [flags]",
                 "Give the loss and the perplexity of a model, or of a checkpoint, over all of the data",
                 EvalCommand},
    CommandEntry{kPlan, "plan", "eagerpipe plan --ranks N --model MODEL [flags]",
                 "Find the fastest command that fits, and predict its run, with no GPU or data", PlanCommand},
    CommandEntry{kBench, "bench", "mpirun -np N eagerpipe bench --model MODEL [flags]",
                 "Time the schedules against each other, with overlap on and off", BenchCommand},
    CommandEntry{kCheck, "check", "mpirun -np N eagerpipe check [flags]",
                 "Prove that this cluster's links work, and that its pipeline equals one rank", CheckCommand},
    CommandEntry{kExport, "export", "eagerpipe export --load DIR --export DIR",
                 "Turn a checkpoint into a Hugging Face folder", ExportCommand},
    CommandEntry{kReport, "report", "eagerpipe report DIR...",
                 "Show one run, or several side by side, as report.html", ReportCommand},
};

bool AsksForHelp(const std::string& word) { return word == "--help" || word == "-help" || word == "-h"; }

std::string Overview() {
  std::string text = "eagerpipe trains transformers across GPUs by pipeline parallelism.\n\n";
  for (const CommandEntry& entry : kCommands)
    absl::StrAppendFormat(&text, "  %s\n      %s\n", entry.usage, entry.summary);
  return text + "\neagerpipe COMMAND --help lists a command's flags.\n";
}

absl::StatusOr<const CommandEntry*> FindCommand(const std::string& name) {
  std::vector<std::string> names;
  for (const CommandEntry& entry : kCommands) {
    if (absl::EqualsIgnoreCase(entry.name, name)) return &entry;
    names.emplace_back(entry.name);
  }
  return Invalid("unknown command '%s'; the nearest is '%s', and --help lists all", name,
                 Nearest(name, names));
}

absl::Status Dispatch(std::span<const std::string> words, World& world) {
  const auto show = [&](const std::string& text) {
    if (world.IsFirstProcess()) Print(text);
    return absl::OkStatus();
  };
  if (words.empty()) return Invalid("no command was given\n\n%s", Overview());
  if (AsksForHelp(words[0]) || words[0] == "help") return show(Overview());
  if (words[0] == "--version") return show(VersionText());
  EP_ASSIGN_OR_RETURN(const CommandEntry* entry, FindCommand(words[0]));
  if (std::ranges::any_of(words, AsksForHelp)) {
    return show(absl::StrCat(entry->usage, "\n", entry->summary, ".\n", FlagHelp(entry->command)));
  }
  EP_RETURN_IF_ERROR(world.CheckLauncherMatches());

  const absl::StatusOr<Settings> settings =
      ParseFlags(entry->command, words.subspan(1), world.group().size());
  Peers peers(world.group(), Seconds(settings.value_or(Settings()).timeout_s));
  EP_RETURN_IF_ERROR(StartUp(entry->command, settings, peers));
  return entry->run(*settings, peers);
}

}  // namespace
}  // namespace eagerpipe

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file size then gives an error, as a full disk does
  eagerpipe::World world;
  const absl::Status status = eagerpipe::Dispatch(std::vector<std::string>(argv + 1, argv + argc), world);
  if (status.ok()) return EXIT_SUCCESS;
  if (world.IsFirstProcess()) absl::FPrintF(stderr, "eagerpipe: %s\n", status.message());
  return absl::IsCancelled(status) ? EX_TEMPFAIL : EXIT_FAILURE;
}
