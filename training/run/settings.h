// Options as text: the form in which they are typed, laid over each other and stored.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace ortrain {

// A word for each time that an option is given. A flag is "true" or "false". No words mean "none".
using Words = std::vector<std::string>;
// By the options' names without dashes. An option that is absent has its default.
using Settings = std::map<std::string, Words>;

}  // namespace ortrain
