// Ctrl-C and its kin as a request to stop.
#pragma once

namespace ortrain {

// From now on SIGINT, SIGTERM, SIGHUP and SIGUSR1 only ask to stop. Ctrl-C a second time ends the process at once.
void catch_stop_signals();
// The first such signal's number, or 0.
int stop_signal();

}  // namespace ortrain
