#include "launch/process/stop_request.h"

#include <atomic>
#include <csignal>
#include <map>

#include "absl/strings/str_format.h"

namespace eagerpipe {
namespace {

std::atomic<const char*> noted_signal = nullptr;

int live_stop_requests = 0;
std::map<int, struct sigaction> earlier_handlers;  // by signal

void NoteSignal(int number) {
  noted_signal = number == SIGTERM  ? "SIGTERM"
                 : number == SIGINT ? "SIGINT"
                 : number == SIGHUP ? "SIGHUP"
                                    : "SIGUSR1";
}

}  // namespace

StopRequest::StopRequest(std::optional<double> time_limit_minutes) : time_limit_minutes_(time_limit_minutes) {
  for (const int number : {SIGTERM, SIGUSR1, SIGINT, SIGHUP, SIGPIPE}) {
    struct sigaction action{}, earlier{};
    sigaction(number, nullptr, &earlier);
    const bool is_under_nohup = number == SIGHUP && earlier.sa_handler == SIG_IGN;
    action.sa_handler = number == SIGPIPE || is_under_nohup ? SIG_IGN : NoteSignal;
    action.sa_flags = static_cast<int>(number == SIGINT ? SA_RESTART | SA_RESETHAND : SA_RESTART);
    sigaction(number, &action, nullptr);
    earlier_handlers.try_emplace(number, earlier);
  }
  ++live_stop_requests;
}

StopRequest::~StopRequest() { --live_stop_requests; }

void StopRequest::ReturnSignals(bool obeyed) {
  if (live_stop_requests > 0) return;
  for (const auto& [number, handler] : earlier_handlers) sigaction(number, &handler, nullptr);
  earlier_handlers.clear();
  if (obeyed) noted_signal = nullptr;
}

std::string StopRequest::Reason(int rank) const {
  if (const char* name = noted_signal) return absl::StrFormat("%s to rank %d", name, rank);
  if (!time_limit_minutes_ || running_.Milliseconds() < *time_limit_minutes_ * 60e3) return "";
  return absl::StrFormat("--exit-duration-in-mins %g", *time_limit_minutes_);
}

}  // namespace eagerpipe
