// Ends the threads of gloo's process groups. dtensor_rules/_compat/shutdown.py says why.
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>
#include <vector>

#include "python/bindings.h"

namespace py = pybind11;

namespace dtensor_rules {
namespace {

bool uses_gloo(c10d::ProcessGroup& group) {
  return std::ranges::any_of(group.getDeviceTypes(), [&](const c10::Device& device) {
    return group.getBackend(device.type())->getBackendName() == "gloo";
  });
}

// A backend's destructor joins its threads. It first waits for collectives in flight, which other
// ranks may never join, so it runs on a thread that can be left behind.
void release_gloo_groups(const std::vector<c10d::ProcessGroup*>& groups,
                         std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  std::vector<std::future<void>> released;
  for (c10d::ProcessGroup* group : groups) {
    if (uses_gloo(*group)) {
      std::packaged_task<void()> release(
          [owned = c10::intrusive_ptr<c10d::ProcessGroup>::reclaim_copy(group)] {
            owned->release_resources();
          });
      released.push_back(release.get_future());
      std::thread(std::move(release)).detach();
    }
  }
  for (const std::future<void>& done : released) {
    done.wait_until(deadline);
  }
}

}  // namespace

void bind_process_groups(py::module_& m) {
  m.def("release_gloo_groups", &release_gloo_groups, py::call_guard<py::gil_scoped_release>());
}

}  // namespace dtensor_rules
