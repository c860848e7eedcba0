// Turns the statuses of NVIDIA's libraries into Errors.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

namespace ortrain::cuda {

// `action` goes on "... failed while": "launching a kernel". The other libraries' overloads stand where they are used.
void require(cudaError_t status, std::string_view action);

}  // namespace ortrain::cuda
