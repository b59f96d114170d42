// Builds a SPIR-V module for the device of a SYCL queue, and launches it there.
//
// This is host code only, so an ordinary C++17 compiler builds it against the SYCL runtime's headers. It does
// not link to libtorch.

#include "launcher.h"

#include <cstddef>
#include <cstdint>
#include <sycl/sycl.hpp>
#include <vector>

namespace experimental = sycl::ext::oneapi::experimental;

// The kernel lives until the process ends.
EXPORT const char* xe_build(sycl::queue* queue, const std::byte* spirv, size_t size, const char* options,
                            sycl::kernel** kernel) {
  return guarded([&] {
    auto source = experimental::create_kernel_bundle_from_source(
        queue->get_context(), experimental::source_language::spirv, std::vector<std::byte>(spirv, spirv + size));
    auto built = experimental::build(source, {queue->get_device()},
                                     experimental::properties{experimental::build_options{std::string(options)}});
    *kernel = new sycl::kernel(built.ext_oneapi_get_kernel("attention"));
  });
}

// Returns without waiting. The kernel's parameters are pointers, then longs, then ints, then one float.
EXPORT const char* xe_launch(sycl::queue* queue, sycl::kernel* kernel, size_t groups, size_t group_size,
                             void* const* pointers, int pointer_count, const int64_t* longs, int long_count,
                             const int32_t* ints, int int_count, float scale) {
  return guarded([&] {
    queue->submit([&](sycl::handler& handler) {
      int next = 0;
      for (int i = 0; i < pointer_count; ++i) handler.set_arg(next++, static_cast<void*>(pointers[i]));
      for (int i = 0; i < long_count; ++i) handler.set_arg(next++, int64_t{longs[i]});
      for (int i = 0; i < int_count; ++i) handler.set_arg(next++, int32_t{ints[i]});
      handler.set_arg(next, scale);
      handler.parallel_for(sycl::nd_range<1>(groups * group_size, group_size), *kernel);
    });
  });
}
