#include "python/dtensors.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <utility>

#include "ops/shards.h"
#include "python/bindings.h"
#include "runtime/captures.h"
#include "runtime/chunks.h"
#include "runtime/peers.h"
#include "runtime/random.h"

namespace dtensor_rules {
namespace {

bool is_distributed_dtensor(const at::Tensor& tensor) {
  const py::gil_scoped_acquire gil;
  const py::object value = checked(THPVariable_Wrap(tensor));
  return dtensors->holds(value.ptr()) && dtensors->distribution(value)->layout != Layout{};
}

void bind_meshes(py::module_& m) {
  py::class_<LocalMesh, std::shared_ptr<LocalMesh>>(m, "LocalMesh")
      .def(py::init([](py::object device_mesh, Mesh shape,
                       const std::optional<Coordinate>& coordinate, std::vector<std::string> names,
                       std::vector<std::string> groups, bool rising) {
        Coordinate place = coordinate.value_or(Coordinate(shape.size()));
        return LocalMesh{{std::move(shape), std::move(place)},
                         std::move(names),
                         std::move(groups),
                         coordinate.has_value(),
                         keep(std::move(device_mesh)),
                         rising};
      }))
      .def_readonly("shape", &LocalMesh::mesh)
      .def_readonly("coordinate", &LocalMesh::coordinate)
      .def_readonly("names", &LocalMesh::names)
      .def_readonly("inside", &LocalMesh::inside)
      .def_property_readonly("device_mesh",
                             [](const LocalMesh& mesh) { return kept(mesh.device_mesh); });
  py::class_<Distribution, std::shared_ptr<Distribution>>(m, "Distribution")
      .def(py::init(
          [](std::shared_ptr<LocalMesh> mesh, Layout layout, py::object spec, bool stated) {
            static int64_t count = 0;
            return Distribution{count++, std::move(mesh), std::move(layout), keep(std::move(spec)),
                                stated};
          }))
      .def_readonly("mesh", &Distribution::mesh)
      .def_readonly("layout", &Distribution::layout, py::return_value_policy::copy);
  py::class_<Peers, std::shared_ptr<Peers>>(m, "Peers")
      .def(py::init([](std::shared_ptr<LocalMesh> mesh) {
        return std::make_shared<Peers>(std::move(mesh), /*differentiable=*/false, Links());
      }))
      .def("all_reduce", &Peers::all_reduce)
      .def("exchange", &Peers::exchange)
      .def("all_gather", &Peers::all_gather);
}

}  // namespace

DTensors::DTensors(py::object helpers)
    : helpers_(std::move(helpers)),
      type_(helpers_.attr("DTensor")),
      new_(type_.attr("__new__")),
      pending_type_(helpers_.attr("PENDING_TYPE")),
      traced_types_(helpers_.attr("TRACED_TYPES")),
      explicit_context_(helpers_.attr("explicit_context")) {}

bool DTensors::is_traced(const at::Tensor& local) const {
  return !is_ordinary(local) && py::isinstance(checked(THPVariable_Wrap(local)), traced_types_);
}

py::object DTensors::local_of(PyObject* tensor, bool distributed) const {
  py::object local =
      distributed ? attribute(tensor, local_) : py::reinterpret_borrow<py::object>(tensor);
  // A raw kernel cannot wait for a collective. `local` keeps `elem` alive.
  if (!THPVariable_CheckExact(local.ptr()) && py::isinstance(local, pending_type_)) {
    local.attr("wait")();
    return local.attr("elem");
  }
  return local;
}

// Meshes count by identity: an equal one may belong to a later process group, or to a simulated
// rank.
std::shared_ptr<Distribution> DTensors::identify(py::handle spec,
                                                 const std::array<PyObject*, 4>& parts) {
  const auto or_none = [](PyObject* part) { return py::handle(part == nullptr ? Py_None : part); };
  const py::tuple key = py::make_tuple(reinterpret_cast<uintptr_t>(parts[0]), or_none(parts[1]),
                                       or_none(parts[2]), or_none(parts[3]));
  auto found = py::reinterpret_borrow<py::object>(PyDict_GetItemWithError(known_.ptr(), key.ptr()));
  if (!found) {
    const bool hashable = PyErr_Occurred() == nullptr;  // a symbolic split factor is not
    PyErr_Clear();
    found = helpers_.attr("identify")(spec);
    if (known_.size() >= seen_.size()) {
      known_.clear();
    }
    if (hashable) {
      known_[key] = found;
    }
  }
  return found.cast<std::shared_ptr<Distribution>>();
}

// Specs are mutable, but the objects in them are not, so those seen lately are known by address.
std::shared_ptr<Distribution> DTensors::distribution(py::handle dtensor) {
  const py::object spec = attribute(dtensor, spec_);
  const py::object fields = attribute(spec, dict_);
  std::array<PyObject*, 4> parts{};
  uintptr_t hash = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i] = PyDict_GetItemWithError(fields.ptr(), field_names_[i].ptr());
    hash = hash * 31 + (reinterpret_cast<uintptr_t>(parts[i]) >> 4U);
  }
  Seen& slot = seen_[hash % seen_.size()];
  if (std::ranges::equal(parts, slot.parts, {}, {}, [](const auto& part) { return part.ptr(); })) {
    return slot.distribution;
  }
  std::shared_ptr<Distribution> found = identify(spec, parts);
  Seen fresh{{}, found};
  std::ranges::transform(parts, fresh.parts.begin(),
                         [](PyObject* part) { return py::reinterpret_borrow<py::object>(part); });
  std::swap(slot, fresh);
  return found;
}

// The autograd engine would turn a ShardingError of C++ into a plain RuntimeError.
void DTensors::with_lock(c10::function_ref<void()> work) {
  const py::gil_scoped_acquire gil;
  try {
    work();
  } catch (const ShardingError& error) {
    set_error("ShardingError", error.what());
    throw py::error_already_set();
  }
}

void DTensors::without_lock(c10::function_ref<void()> work) {
  const py::gil_scoped_release released;
  work();
}

bool DTensors::is_dtensor(const at::Tensor& tensor) {
  if (is_ordinary(tensor)) {
    return false;
  }
  const py::gil_scoped_acquire gil;
  return holds(checked(THPVariable_Wrap(tensor)).ptr());
}

Sharded DTensors::unwrap(const at::Tensor& tensor) {
  if (is_ordinary(tensor)) {
    return {tensor, tensor, nullptr};
  }
  const py::object value = checked(THPVariable_Wrap(tensor));
  const bool distributed = holds(value.ptr());
  const py::object local = local_of(value.ptr(), distributed);
  return {tensor, local.is(value) ? tensor : THPVariable_Unpack(local.ptr()),
          distributed ? distribution(value) : nullptr};
}

at::Tensor DTensors::wrap(const at::Tensor& local, const Handle& spec) {
  const py::object shard = checked(THPVariable_Wrap(local));
  const std::array arguments{type_.ptr(), shard.ptr(), kept(spec).ptr(), Py_False};
  return THPVariable_Unpack(
      checked(PyObject_Vectorcall(new_.ptr(), arguments.data(), 3, keywords_.ptr())).ptr());
}

Handle DTensors::make_spec(const LocalMesh& mesh, const Layout& layout,
                           const Distribution* spelling, const Shape& shape, const Shape& strides,
                           at::ScalarType dtype) {
  const py::object bare = spelling != nullptr
                              ? py::reinterpret_borrow<py::object>(kept(spelling->spec))
                              : helpers_.attr("bare_spec")(kept(mesh.device_mesh), Layout(layout));
  return keep(helpers_.attr("with_meta")(bare, shape, strides, dtype));
}

void DTensors::assign(const at::Tensor& target, const at::Tensor& source) {
  const py::object to = checked(THPVariable_Wrap(target));
  const py::object from = checked(THPVariable_Wrap(source));
  py::setattr(to, local_, attribute(from, local_));
  py::setattr(to, spec_, attribute(from, spec_));
  if (to_shape(target.sym_sizes()) != to_shape(source.sym_sizes()) ||
      to_shape(target.sym_strides()) != to_shape(source.sym_strides())) {
    target.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides());
  }
}

at::Tensor DTensors::reduce_foreign(const Distribution& distribution, const at::Tensor& local,
                                    int mesh_dim) {
  return helpers_.attr("reduce_foreign")(kept(distribution.spec), local, mesh_dim)
      .cast<at::Tensor>();
}

std::optional<int64_t> DTensors::example(const c10::SymInt& size) {
  return helpers_.attr("example")(size).cast<std::optional<int64_t>>();
}

bool DTensors::captures_cuda_graph() {
  return helpers_.attr("captures_cuda_graph")().cast<bool>();
}

Handle DTensors::seed_generators(uint64_t seed) {
  return keep(helpers_.attr("SeededGenerators")(seed));
}

bool DTensors::is_parameter(const at::Tensor& tensor) {
  return py::isinstance(checked(THPVariable_Wrap(tensor)), helpers_.attr("Parameter"));
}

void bind_dtensors(py::module_& m) {
  bind_meshes(m);
  m.def("use_dtensor", [](py::object helpers) {
    host = dtensors = new DTensors(std::move(helpers));
    ops::is_distributed_dtensor = is_distributed_dtensor;
  });
  m.def("distribution", [](py::handle dtensor) { return dtensors->distribution(dtensor); });
  m.def("set_strict", [](bool strict) { host->strict = strict; });
  m.def("is_strict", [] { return host->strict; });
  m.def("forbid", &forbid_in_strict_mode);
  m.def("gather", [](const at::Tensor& local, const Shape& shape,
                     std::shared_ptr<Distribution> distribution) {
    return redistribute({local, local, std::move(distribution)}, shape, {});
  });
  m.def("take_part", &chunks::take);
  m.def("pad_part", &chunks::pad);
  m.def("join_parts", &chunks::join);
  m.def("generator_mark", [](at::Device device) { return generator_mark(device); });
  m.def("refuse_captured", [](const std::string& name, const std::vector<at::Tensor>& results,
                              const std::vector<at::Tensor>& shards) {
    std::vector<const at::Tensor*> own;
    for (const at::Tensor& shard : shards) {
      own.push_back(&shard);
    }
    naming(name, [&] { refuse_captured(results, nullptr, own); });
  });
  m.def("call_audited", [](const std::string& name, const py::function& function) {
    const CaptureWatch watch(nullptr);
    py::object results = function();
    naming(name, [&] { watch.refuse_generators({}); });
    return results;
  });
  m.def("call_seeded", [](int64_t seed, at::Device device, const py::function& function) {
    const SeededScope scope(seed, device, {});
    return function();
  });
}

}  // namespace dtensor_rules
