#include "backends/cpu/onednn.h"

#include <omp.h>

#include "runtime/error.h"

namespace ortrain::cpu {
namespace {

const dnnl::engine& engine() {
  static const dnnl::engine host(dnnl::engine::kind::cpu, 0);
  return host;
}

// oneDNN asks OpenMP how many threads the calling thread may use, both to plan and to run.
class OneThread {
 public:
  OneThread() { omp_set_num_threads(1); }
  ~OneThread() { omp_set_num_threads(saved_); }

 private:
  int saved_ = omp_get_max_threads();
};

}  // namespace

Layout float_layout(const dnnl::memory::dims& extents, const dnnl::memory::dims& strides) {
  return {extents, dnnl::memory::data_type::f32, strides};
}

Layout any_layout(const dnnl::memory::dims& extents) {
  return {extents, dnnl::memory::data_type::f32, dnnl::memory::format_tag::any};
}

Primitive::Primitive(const Describe& describe) {
  const OneThread one_thread;
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  try {
    description_ = describe(engine(), attributes);
  } catch (const dnnl::error& error) {
    fail("oneDNN cannot run it: {}", error.what());
  }
}

Primitive::Primitive(const Layout& from, const Layout& to)
    : Primitive([&](const dnnl::engine& engine, const dnnl::primitive_attr& attributes) {
        return dnnl::reorder::primitive_desc(engine, from, engine, to, attributes);
      }) {}

void Primitive::run(std::initializer_list<Argument> arguments, void* scratch) const {
  const OneThread one_thread;
  std::call_once(generated_, [this] { primitive_ = dnnl::primitive(description_.get()); });
  std::unordered_map<int, dnnl::memory> memories;
  for (const auto& [role, address] : arguments) {
    memories.emplace(role, dnnl::memory(layout(role), engine(), const_cast<void*>(address)));
  }
  memories.emplace(DNNL_ARG_SCRATCHPAD, dnnl::memory(description_.scratchpad_desc(), engine(), scratch));
  dnnl::stream stream(engine());
  primitive_.execute(stream, memories);
  stream.wait();
}

}  // namespace ortrain::cpu
