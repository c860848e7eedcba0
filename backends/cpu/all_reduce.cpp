#include "backends/cpu/all_reduce.h"

#include "backends/cpu/kernel.h"
#include "backends/cpu/stream.h"

namespace ortrain::cpu {
namespace {

void meet(Backend& backend, const std::vector<CollectiveMember>& members) {
  std::vector<std::unique_ptr<Event>> arrivals;
  for (const CollectiveMember& member : members) {
    arrivals.push_back(backend.make_event(member.device, false));
    member.stream->record(*arrivals.back());
  }
  for (const CollectiveMember& member : members) {
    for (const auto& arrival : arrivals) member.stream->wait(*arrival);
  }
}

template <typename T, Combiner kKind>
void combine_copies(const std::vector<CollectiveMember>& members, size_t tensor, Range range) {
  const auto copy_of = [&](size_t member) { return static_cast<T*>(members[member].tensors[tensor]) + range.begin; };
  const int64_t count = range.size();
  T* total = copy_of(0);
  for (size_t member = 1; member < members.size(); ++member) {
    const T* part = copy_of(member);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) total[i] = combine<kKind>(total[i], part[i]);
  }
  for (size_t member = 1; member < members.size(); ++member) std::copy_n(total, count, copy_of(member));
}

void reduce_slice(const std::vector<CollectiveTensor>& tensors, const std::vector<CollectiveMember>& members,
                  size_t member, Team& team) {
  for (size_t index = 0; index < tensors.size(); ++index) {
    const CollectiveTensor& tensor = tensors[index];
    const Range slice = share(tensor.count, std::ssize(members), member);
    team.run_ranges(slice.size(), kGrain, [&](Range part) {
      with_real_type(tensor.dtype, [&]<typename T>(T) {
        with_combiner(tensor.combiner, [&](auto kind) {
          combine_copies<T, kind.value>(members, index, {slice.begin + part.begin, slice.begin + part.end});
        });
      });
    });
  }
}

}  // namespace

void all_reduce(Backend& backend, const std::vector<CollectiveTensor>& tensors,
                const std::vector<CollectiveMember>& members) {
  meet(backend, members);
  for (size_t member = 0; member < members.size(); ++member) {
    auto& stream = dynamic_cast<CpuStream&>(*members[member].stream);
    stream.call([tensors, members, member, &stream] { reduce_slice(tensors, members, member, stream.team()); });
  }
  meet(backend, members);
}

}  // namespace ortrain::cpu
