#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "cli/command_line.h"

int main(int count, char** words) {
  // A closed pipe or a limit on file size must not end a run without its checkpoint or a message.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // The next file to be opened would take a closed stream's number, and get what is printed. Writes to these still
  // fail.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
  const bool is_terminal = isatty(STDOUT_FILENO) != 0 && isatty(STDERR_FILENO) != 0;
  return ortrain::run_command_line({words + 1, words + count}, {std::cout, std::cerr, is_terminal});
}
