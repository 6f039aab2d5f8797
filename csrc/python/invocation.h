// One call as Python sees it: the interpreter's frame, the kernel's arguments, and its results.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "python/reading.h"
#include "runtime/frame.h"

namespace dtensor_rules {

// A program, and how the arguments and results of its calls are arranged. Arguments are numbered as
// in Reading::values, and `defaults` follow them.
struct Prepared {
  // One of the values that an op's schema returns.
  struct Return {
    int result = Result::kUnlisted;  // of the rule, if it is a tensor or a list of them
    bool is_list = false;
  };

  std::shared_ptr<Executable> executable;
  std::vector<py::object> defaults;
  std::vector<size_t> order;  // the kernel's positional arguments, then those for `keywords`
  py::tuple keywords;
  std::map<std::string, size_t> rewritten;  // by the rule's name
  std::vector<Return> returns;
  bool bridged = false;  // Python runs the call on DTensors: see bridge.h
};

// Takes a value, the rule's result that it is or belongs to, and its index in a list.
using Visit = c10::function_ref<py::object(py::handle, int, int)>;

// What a kernel has returned, with `visit` applied to each value. With `as_called` they are the
// results of the caller's own arguments, which may ask for no state where a carry does.
py::object map_results(const Prepared& prepared, py::handle results, Visit visit,
                       bool as_called = false);

class Invocation final : Arguments {
 public:
  Invocation(std::shared_ptr<const Prepared> prepared, Reading&& reading);

  // Takes the results of the call before, if any. Null if the kernel is not to be called again.
  const CallKernel* run_to_kernel(py::handle results);
  [[nodiscard]] py::object call(py::handle kernel) const;
  // The kernel's positional and keyword arguments.
  [[nodiscard]] std::pair<py::tuple, py::dict> arguments() const;
  py::object finish(py::handle returned);

  [[nodiscard]] const Frame& frame() const { return frame_; }

 private:
  void set(const SetInt& step) override;
  void set_tensor(const std::string& name, const at::Tensor& tensor) override;
  void set_flag(const std::string& name) override;
  [[nodiscard]] const std::vector<at::Generator>& generators() const override {
    return reading_.generators;
  }
  void put(Position position, py::object value);
  void close_lists();

  std::shared_ptr<const Prepared> prepared_;
  Reading reading_;
  Frame frame_;
  c10::SmallVector<py::object, 8> values_;               // for the kernel
  std::vector<std::pair<size_t, py::list>> open_lists_;  // whose items are being replaced
};

}  // namespace dtensor_rules
