#include "cli/stop_signal.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <ctime>

namespace ortrain {
namespace {

// A handler can reach nothing but globals.
std::atomic<int> first_signal = 0;
std::atomic<time_t> first_time = 0;

void on_signal(int number) {
  // One Ctrl-C may arrive twice, from the terminal and from a wrapper that passes it on.
  if (first_signal != 0) {
    if (number == SIGINT && time(nullptr) > first_time + 1) _exit(128 + SIGINT);
    return;
  }
  first_time = time(nullptr);
  first_signal = number;
}

}  // namespace

void catch_stop_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGUSR1}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (number == SIGHUP && action.sa_handler == SIG_IGN) continue;  // Under nohup.
    action.sa_handler = on_signal;
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
  }
}

int stop_signal() { return first_signal; }

}  // namespace ortrain
