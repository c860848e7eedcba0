#include "executor/agreement.h"

#include <algorithm>

#include "runtime/error.h"

namespace ortrain {
namespace {

template <typename Number>
Number from_rank(Backend& backend, int rank, Number own) {
  backend.broadcast(&own, sizeof own, rank);
  return own;
}

std::string text_from_rank(Backend& backend, int rank, std::string own) {
  own.resize(from_rank(backend, rank, own.size()));
  backend.broadcast(own.data(), std::ssize(own), rank);
  return own;
}

std::string line_at(const std::string& lines, size_t position) {
  const size_t begin = position == 0 ? 0 : lines.rfind('\n', position - 1) + 1;
  return begin >= lines.size() ? "nothing more" : "'" + lines.substr(begin, lines.find('\n', begin) - begin) + "'";
}

}  // namespace

void require_agreement(Backend& backend, const std::string& subject, const std::string& account) {
  const size_t digest = std::hash<std::string>()(account);
  const size_t leaders = from_rank(backend, 0, digest);
  for (int rank = 1; rank <= backend.devices().back().rank; ++rank) {
    if (from_rank(backend, rank, digest) == leaders) continue;
    const std::string first = text_from_rank(backend, 0, account);
    const std::string other = text_from_rank(backend, rank, account);
    const size_t position = std::ranges::mismatch(first, other).in1 - first.begin();
    fail(
        "the ranks disagree on {}: rank 0 has {}, but rank {} has {}. Start all of them with the same command and "
        "files.",
        subject, line_at(first, position), rank, line_at(other, position));
  }
}

bool leaders_choice(Backend& backend, bool own_choice) { return from_rank(backend, 0, own_choice); }

}  // namespace ortrain
