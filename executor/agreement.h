// Keeps the processes of one job from working at cross purposes.
#pragma once

#include "runtime/backend.h"

namespace ortrain {

// All processes call this together. Throws an Error that quotes the first line in which their accounts differ.
void require_agreement(Backend& backend, const std::string& subject, const std::string& account);

// The first process's answer, for a decision that rests on a clock or a signal.
bool leaders_choice(Backend& backend, bool own_choice);

}  // namespace ortrain
