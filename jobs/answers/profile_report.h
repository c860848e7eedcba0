// A profile for people, for programs, for a browser and for Perfetto.
#pragma once

#include <string>
#include <vector>

#include "jobs/profile.h"

namespace ortrain {

std::vector<std::string> profile_lines(const Profile& profile);
std::string profile_json(const Profile& profile);
// One self-contained page: each device's memory over the step, and the streams' timeline.
std::string profile_page(const Profile& profile, const std::string& title);
// In the Trace Event Format.
std::string profile_trace(const Profile& profile);

}  // namespace ortrain
