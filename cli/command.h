// One of the things that `ortrain` does.
#pragma once

#include <memory>

#include "cli/console.h"
#include "cli/options.h"

namespace ortrain {

struct CommandHelp {
  std::string name;  // "train", or "new unet".
  std::string summary;
  std::string examples;
};

// What a command was called with, after its options have taken their values.
struct Invocation {
  Console& console;
  const Options& options;
  const Arguments& arguments;

  // Empty if there is none.
  std::filesystem::path config() const { return arguments.contains("config") ? arguments.at("config").front() : ""; }
};

class Command {
 public:
  virtual ~Command() = default;

  virtual CommandHelp help() const = 0;
  // The options refer to the command's own members.
  virtual void declare(Options& options) = 0;
  // May add arguments, before the options take their values.
  virtual void complete(Arguments& /*arguments*/, const Options& /*options*/) const {}
  virtual void run(const Invocation& call) = 0;
};

std::unique_ptr<Command> make_train_command();
std::unique_ptr<Command> make_eval_command();
std::unique_ptr<Command> make_infer_command();
std::unique_ptr<Command> make_optimize_command();
std::unique_ptr<Command> make_profile_command();
std::unique_ptr<Command> make_inspect_command();
std::unique_ptr<Command> make_devices_command();
std::unique_ptr<Command> make_new_unet_command();
std::unique_ptr<Command> make_new_cells_command();

}  // namespace ortrain
