// The launcher, with what the twin adds: a SYCL queue on Intel's OpenCL runtime for CPUs, and kernels compiled
// from source to binaries that can be kept.

#include "launcher.cpp"

#include <CL/cl.h>

#include <stdexcept>
#include <sycl/backend/opencl.hpp>

namespace {

constexpr auto opencl = sycl::backend::opencl;

void check(cl_int status) {
  if (status != CL_SUCCESS) throw std::runtime_error("OpenCL error " + std::to_string(status));
}

void build(cl_program program, cl_device_id device, const char* options) {
  if (clBuildProgram(program, 1, &device, options, nullptr, nullptr) == CL_SUCCESS) return;
  size_t size;
  check(clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size));
  std::string log(size, '\0');
  check(clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, size, log.data(), nullptr));
  throw std::runtime_error(log);
}

}  // namespace

EXPORT const char* twin_queue(sycl::queue** queue) {
  return guarded([&] {
    sycl::device cpu([](const sycl::device& device) {
      return device.is_cpu() && device.get_platform().get_info<sycl::info::platform::name>() == "Intel(R) OpenCL" ? 1 : -1;
    });
    *queue = new sycl::queue(cpu, sycl::property::queue::in_order{});
  });
}

EXPORT const char* twin_wait(sycl::queue* queue) {
  return guarded([&] { queue->wait_and_throw(); });
}

// The binary is valid until this thread's next call.
EXPORT const char* twin_compile(sycl::queue* queue, const char* source, const char* options, unsigned char** binary,
                                size_t* size) {
  return guarded([&] {
    thread_local std::vector<unsigned char> bytes;
    cl_int status;
    cl_program program =
        clCreateProgramWithSource(sycl::get_native<opencl>(queue->get_context()), 1, &source, nullptr, &status);
    check(status);
    build(program, sycl::get_native<opencl>(queue->get_device()), options);
    check(clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof *size, size, nullptr));
    bytes.resize(*size);
    *binary = bytes.data();
    check(clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof *binary, binary, nullptr));
    check(clReleaseProgram(program));
  });
}

EXPORT const char* twin_load(sycl::queue* queue, const unsigned char* binary, size_t size, sycl::kernel** kernel) {
  return guarded([&] {
    cl_device_id device = sycl::get_native<opencl>(queue->get_device());
    cl_int status;
    cl_program program = clCreateProgramWithBinary(sycl::get_native<opencl>(queue->get_context()), 1, &device, &size,
                                                   &binary, nullptr, &status);
    check(status);
    build(program, device, "");
    cl_kernel native = clCreateKernel(program, "attention", &status);
    check(status);
    *kernel = new sycl::kernel(sycl::make_kernel<opencl>(native, queue->get_context()));
  });
}
