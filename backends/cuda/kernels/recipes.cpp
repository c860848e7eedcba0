#include "backends/cuda/kernels/recipes.h"

namespace ortrain::cuda {
namespace {

// Calls `action` with the op as its own type, if that is one of the table's.
template <typename... Ops, typename Action>
void with_type(std::type_identity<std::tuple<Ops...>> /*table*/, const Op& op, Action action) {
  const auto consider = [&](const auto* typed) {
    if (typed != nullptr) action(*typed);
  };
  (consider(dynamic_cast<const Ops*>(&op)), ...);
}

}  // namespace

Recipe make_recipe(const KernelRequest& request, const Libraries& libraries) {
  std::optional<Recipe> recipe;
  with_type(std::type_identity<Primitives>(), *request.op, [&](const auto& op) {
    if constexpr (requires { recipe_for(op, request); }) {
      recipe = recipe_for(op, request);
    } else {
      recipe = recipe_for(op, request, libraries);
    }
  });
  if (!recipe) fail("there is no GPU kernel for {}. Use --devices cpu:0.", request.op->name());
  return std::move(*recipe);
}

std::optional<int64_t> overhead_of(const Op& op, const Signature& signature) {
  std::optional<int64_t> bytes = 0;
  with_type(std::type_identity<Primitives>(), op, [&](const auto& typed) {
    if constexpr (requires { overhead_bytes(typed, signature); }) bytes = overhead_bytes(typed, signature);
  });
  return bytes;
}

}  // namespace ortrain::cuda
