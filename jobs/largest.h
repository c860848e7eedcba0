// The largest batch and image that the devices take at full speed, and nearly so.
#pragma once

#include "jobs/profile.h"

namespace ortrain {

Largest find_largest(Engine& engine, const ProfileOptions& options);

}  // namespace ortrain
