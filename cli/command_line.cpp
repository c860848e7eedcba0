#include "cli/command_line.h"

#include <CLI/CLI.hpp>
#include <csignal>

#include "cli/commands.h"
#include "cli/stop_signal.h"
#include "jobs/job.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

std::string overview() {
  std::string page =
      "ortrain trains and runs ONNX models on images of any size, over any number of devices.\n\nCommands:\n";
  for (const CommandHelp& command : all_commands()) page += text("  {:<12}{}\n", command.name, command.summary);
  return page + R"(
Examples:
  ortrain new unet --out unet.onnx
  ortrain train unet.onnx --images data/images --masks data/masks --val-split 0.2 --out run
  ortrain infer run/best.onnx new_images --out predicted

`ortrain COMMAND --help` lists a command's options, and `ortrain --version` gives the version.
)";
}

// Takes the command's name off the front of the words.
const CommandHelp& choose(Words& words) {
  Words names;
  for (const CommandHelp& command : all_commands()) {
    names.emplace_back(command.name);
    const Words name = split_at(' ', command.name);
    if (words.size() < name.size() || !std::equal(name.begin(), name.end(), words.begin())) continue;
    words.erase(words.begin(), words.begin() + std::ssize(name));
    return command;
  }
  if (words.front() == "new")
    throw UsageError("say what to make: `ortrain new recipe`, `ortrain new unet` or `ortrain new cells`.");
  const std::string guess = words.front() == "predict" ? "infer" : closest(words.front(), names);
  throw UsageError(
      text("there is no command '{}'.{}", words.front(), guess.empty() ? "" : text(" Did you mean {}?", guess)));
}

void add_to(CLI::App& app, const Option& option, Settings& arguments) {
  std::string names = option.is(Option::kPositional) ? option.placeholder : "--" + option.name;
  if (!option.alias.empty()) names += ",--" + option.alias;
  std::string help = option.help;
  if (option.is(Option::kRequired) && !option.is(Option::kPositional)) help += " (required)";
  if (const Words usual = option.print(); !usual.empty()) help += text(" [{}]", print_value(usual));
  const auto keep = [&arguments, &option](const Words& words) {
    arguments[option.name] = option.is(Option::kRepeatable) ? words : Words{words.back()};
    return true;
  };
  CLI::Option* added = app.add_option(names, keep, help)->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  if (option.is(Option::kPositional)) {
    added->multi_option_policy(CLI::MultiOptionPolicy::Throw);
    if (option.is(Option::kRepeatable)) added->expected(1, -1)->allow_extra_args();
    return;
  }
  added->group(option.group)->option_text(option.placeholder.empty() ? " " : option.placeholder);
  if (option.placeholder.empty()) added->expected(0);
}

[[noreturn]] void refuse_extras(const Words& extras, const Options& options) {
  for (const std::string& word : extras) {
    if (!word.starts_with('-') || word.find_first_not_of('-') == std::string::npos) continue;
    const std::string spelled = word.substr(0, word.find('='));
    throw UsageError(text("there is no option {}.{}", spelled,
                          options.suggestion_for(spelled.substr(spelled.find_first_not_of('-')))));
  }
  throw UsageError(text("'{}' is one word too many. Lists take commas and no spaces.", extras.front()));
}

// Nothing if the help was asked for, and has been printed.
std::optional<Settings> parse(const CommandHelp& help, const Words& words, std::ostream& out) {
  Recipe defaults(help.command);
  const Options options = options_of(defaults);
  CLI::App app(help.summary, text("ortrain {}", help.name));
  app.allow_extras();
  Settings arguments;
  for (const Option& option : options.all()) add_to(app, option, arguments);
  app.get_help_ptr()->group("General");
  try {
    app.parse(Words(words.rbegin(), words.rend()));
  } catch (const CLI::CallForHelp&) {
    out << app.help() << "\nExamples:\n" << help.examples;
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw UsageError(text("{}.", error.what()));
  }
  if (app.remaining_size() > 0) refuse_extras(app.remaining(), options);
  return arguments;
}

void run_command(const CommandHelp& help, const Words& words, Streams streams) {
  const std::optional<Settings> typed = parse(help, words, streams.out);
  if (!typed) return;
  const Recipe recipe = resolve(help.command, *typed);
  Console console(streams, recipe.json);
  const Answer answer = perform(recipe, console);
  if (!recipe.json || !answer.is_the_result) {
    for (const std::string& line : answer.lines) console.say(line);
  }
  if (recipe.json) console.print_json(answer.json);
  if (answer.interrupted) throw Interrupted();
  if ((recipe.json || answer.is_the_result) && !console.has_been_heard())
    fail("cannot write the answer to the standard output. Check where that leads, and that there is room.");
}

// `help_call` becomes the call that explains what was tried.
void dispatch(Words words, Streams streams, std::string& help_call) {
  if (words.empty())
    throw UsageError("name a command: train, eval, infer, optimize, profile, inspect, devices or new.");
  if (words.front() == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  if (words.front() == "--version") {
    streams.out << "ortrain " ORTRAIN_VERSION "\n";
  } else if (words.front() == "--help" || words.front() == "-h" || words == Words{"new", "--help"}) {
    streams.out << overview();
  } else {
    const CommandHelp& command = choose(words);
    help_call = text("ortrain {} --help", command.name);
    run_command(command, words, streams);
  }
}

}  // namespace

int run_command_line(const Words& words, Streams streams) {
  std::string help_call = "ortrain --help";
  const auto report = [&](const std::string& message, int status) {
    Console(streams, true).say("ortrain: " + message);
    return status;
  };
  try {
    dispatch(words, streams, help_call);
    return 0;
  } catch (const UsageError& error) {
    return report(text("{} See `{}`.", error.what(), help_call), 2);
  } catch (const Interrupted&) {
    return report("stopped.", 128 + (stop_signal() != 0 ? stop_signal() : SIGINT));
  } catch (const std::bad_alloc&) {
    return report("out of memory. Set a lower --memory, or use a smaller --batch or --crop.", 1);
  } catch (const std::logic_error& error) {
    return report(text("internal error, which is a bug in ortrain and no fault of yours: {}", error.what()), 1);
  } catch (const std::exception& error) {
    return report(error.what(), 1);
  }
}

}  // namespace ortrain
