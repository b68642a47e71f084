#include "launch/stop_request.h"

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
  noted_signal = number == SIGTERM ? "SIGTERM" : number == SIGINT ? "SIGINT" : "SIGUSR1";
}

}  // namespace

StopRequest::StopRequest(std::optional<double> time_limit_minutes) : time_limit_minutes_(time_limit_minutes) {
  for (const int number : {SIGTERM, SIGUSR1, SIGINT}) {
    struct sigaction action{}, earlier{};
    action.sa_handler = NoteSignal;
    action.sa_flags = static_cast<int>(number == SIGINT ? SA_RESTART | SA_RESETHAND : SA_RESTART);
    sigaction(number, &action, &earlier);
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

std::optional<std::string> StopRequest::Poll(Peers& peers, const std::string& when) const {
  std::string mine;
  if (const char* name = noted_signal) {
    mine = absl::StrFormat("%s to rank %d", name, peers.rank());
  } else if (time_limit_minutes_ && running_.Milliseconds() >= *time_limit_minutes_ * 60e3) {
    mine = absl::StrFormat("--exit-duration-in-mins %g", *time_limit_minutes_);
  }
  for (const std::string& reason : peers.Gather(mine, when)) {
    if (!reason.empty()) return reason;
  }
  return std::nullopt;
}

}  // namespace eagerpipe
