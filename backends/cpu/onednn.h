// oneDNN, one thread at a time: kernels cut their work into blocks and share those among their own team.
#pragma once

#include <dnnl.hpp>
#include <functional>
#include <initializer_list>
#include <mutex>

namespace ortrain::cpu {

using Layout = dnnl::memory::desc;

Layout float_layout(const dnnl::memory::dims& extents, const dnnl::memory::dims& strides);
// Lets the primitive choose.
Layout any_layout(const dnnl::memory::dims& extents);

class Primitive {
 public:
  using Describe = std::function<dnnl::primitive_desc_base(const dnnl::engine&, const dnnl::primitive_attr&)>;
  struct Argument {
    int role;  // DNNL_ARG_SRC and the like.
    const void* address;
  };

  explicit Primitive(const Describe& describe);
  // Changes a tensor's layout.
  Primitive(const Layout& from, const Layout& to);

  Layout layout(int role) const { return description_.query_md(dnnl::query::exec_arg_md, role); }
  int64_t scratch_bytes() const { return static_cast<int64_t>(description_.scratchpad_desc().get_size()); }
  std::string method() const { return description_.impl_info_str(); }
  // Code is generated at the first run, since most kernels are only made to be planned with.
  void run(std::initializer_list<Argument> arguments, void* scratch) const;

 private:
  dnnl::primitive_desc_base description_;
  mutable std::once_flag generated_;
  mutable dnnl::primitive primitive_;
};

}  // namespace ortrain::cpu
