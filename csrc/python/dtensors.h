#pragma once

#include <array>
#include <memory>

#include "python/casters.h"
#include "runtime/host.h"

namespace dtensor_rules {

inline Handle keep(py::object object) {
  return {object.release().ptr(), [](void* kept) {
            if (Py_IsInitialized() != 0) {
              const py::gil_scoped_acquire gil;
              Py_DECREF(static_cast<PyObject*>(kept));
            }
          }};
}

inline py::handle kept(const Handle& handle) {
  return handle ? static_cast<PyObject*>(handle.get()) : Py_None;
}

// Reads and makes DTensors for the interpreter, whose lock is the GIL. There is one, which is never
// destroyed.
class DTensors final : public Host {
 public:
  // `helpers` is the module that has what is easier said in Python.
  explicit DTensors(py::object helpers);

  [[nodiscard]] bool holds(PyObject* value) const {
    return PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(type_.ptr())) != 0;
  }
  // Whether `local` is one of torch.compile's tensors, which have no values.
  [[nodiscard]] bool is_traced(const at::Tensor& local) const override;
  // The shard of a DTensor, or else the tensor.
  [[nodiscard]] py::object local_of(PyObject* tensor, bool distributed) const;
  std::shared_ptr<Distribution> distribution(py::handle dtensor);
  // Whether an ExplicitRedistributionContext of torch is active.
  [[nodiscard]] bool wants_explicit_moves() const { return !explicit_context_().is_none(); }

  void with_lock(c10::function_ref<void()> work) override;
  void without_lock(c10::function_ref<void()> work) override;
  bool is_dtensor(const at::Tensor& tensor) override;
  Sharded unwrap(const at::Tensor& tensor) override;
  at::Tensor wrap(const at::Tensor& local, const Handle& spec) override;
  Handle make_spec(const LocalMesh& mesh, const Layout& layout, const Distribution* spelling,
                   const Shape& shape, const Shape& strides, at::ScalarType dtype) override;
  void assign(const at::Tensor& target, const at::Tensor& source) override;
  at::Tensor reduce_foreign(const Distribution& distribution, const at::Tensor& local,
                            int mesh_dim) override;
  std::optional<int64_t> example(const c10::SymInt& size) override;
  bool captures_cuda_graph() override;
  Handle seed_generators(uint64_t seed) override;
  bool is_parameter(const at::Tensor& tensor) override;

 private:
  struct Seen {
    std::array<py::object, 4> parts;
    std::shared_ptr<Distribution> distribution;
  };

  std::shared_ptr<Distribution> identify(py::handle spec, const std::array<PyObject*, 4>& parts);

  py::object helpers_;
  py::object type_;
  py::object new_;
  py::object pending_type_;
  py::object traced_types_;
  py::object explicit_context_;
  py::handle local_ = interned("_local_tensor");
  py::handle spec_ = interned("_spec");
  py::handle dict_ = interned("__dict__");
  py::object keywords_ = py::make_tuple(interned("requires_grad"));
  std::array<py::handle, 4> field_names_{interned("mesh"), interned("placements"),
                                         interned("shard_order"),
                                         interned("use_strided_shard_as_shard_order")};
  std::array<Seen, 509> seen_;
  py::dict known_;
};

inline DTensors* dtensors = nullptr;

}  // namespace dtensor_rules
