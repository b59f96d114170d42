// The SYCL calls behind torch.xpu's streams and events, for as_torch.py. An error ends the process.

#include <sycl/sycl.hpp>

extern "C" {

sycl::queue* new_queue(bool gpu) {
  static sycl::device device(gpu ? sycl::gpu_selector_v : sycl::cpu_selector_v);
  static sycl::context context(device);
  return new sycl::queue(context, device, sycl::property::queue::in_order{});
}

void* allocate(sycl::queue* queue, size_t bytes) { return sycl::aligned_alloc_device(512, bytes, *queue); }
void copy(sycl::queue* queue, void* to, const void* from, size_t bytes) { queue->memcpy(to, from, bytes); }
void synchronize(sycl::queue* queue) { queue->wait_and_throw(); }

sycl::event* record(sycl::queue* queue) { return new sycl::event(queue->ext_oneapi_submit_barrier()); }
void wait_event(sycl::queue* queue, sycl::event* event) { queue->ext_oneapi_submit_barrier({*event}); }
void destroy(sycl::event* event) { delete event; }

long query(sycl::event* event) {
  using namespace sycl::info;
  return event->get_info<event::command_execution_status>() == event_command_status::complete;
}
}
