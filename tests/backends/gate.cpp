// Holds a queue up, so that a test can see what returns before the queue has run.

#include <chrono>
#include <future>
#include <sycl/sycl.hpp>

#include "../../csrc/xe/launcher.h"

static std::promise<void> opened;

// It opens by itself in the end, so that a call which does wait fails its test rather than hangs.
EXPORT const char* close_gate(sycl::queue* queue) {
  return guarded([&] {
    queue->submit([&](sycl::handler& handler) {
      handler.host_task([open = opened.get_future().share()] { open.wait_for(std::chrono::seconds(30)); });
    });
  });
}

EXPORT const char* open_gate() {
  return guarded([] { opened.set_value(); });
}
