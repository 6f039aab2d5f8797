// What the interpreter needs from the language that DTensor is written in.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "program/steps.h"

namespace dtensor_rules {

// Keeps an object of the host alive. It may be dropped on any thread.
using Handle = std::shared_ptr<void>;

// A device mesh, as this rank sees it.
struct LocalMesh : Rank {
  std::vector<std::string> names;   // by mesh dim
  std::vector<std::string> groups;  // the names of the process groups, by mesh dim
  bool inside = true;               // a rank outside the mesh has the coordinate of the first
  Handle device_mesh;
  bool rising = true;  // along each mesh dim, as the ranks of a process group do
  // Set only in the copy that one traced call has: see collectives::after_witness.
  std::shared_ptr<at::Tensor> witness = nullptr;
  bool witnesses_gradients = false;  // the call's function may be idle on some ranks
  bool witnesses_all = false;        // otherwise the witness is shown only exchanges
};

// How a DTensor lies on its mesh. The caches know it by its number.
struct Distribution {
  int64_t number = 0;
  std::shared_ptr<LocalMesh> mesh;
  Layout layout;
  Handle spec;  // without a shape
  // Whether a result may take the spec: a compiled graph keeps nothing of one but its placements.
  bool stated_by_placements = false;
};

// A tensor as the caller passes it, and this rank's part of it. It owns neither: counting a
// reference to a tensor that Python holds costs as much as a small op.
struct Sharded {
  const at::Tensor& tensor;
  const at::Tensor& local;                     // with its data in place
  std::shared_ptr<Distribution> distribution;  // null for a plain tensor
};

// A tensor that the kernel returned.
struct Result {
  static constexpr int kUnlisted = -1;

  at::Tensor tensor;
  int index = kUnlisted;  // among the rule's results
  int element = kNotInList;
};

// The interpreter runs under the host's lock, which therefore guards its caches too.
class Host {
 public:
  Host() = default;
  Host(const Host&) = delete;
  Host(Host&&) = delete;
  Host& operator=(const Host&) = delete;
  Host& operator=(Host&&) = delete;
  virtual ~Host() = default;

  virtual void with_lock(c10::function_ref<void()> work) = 0;
  virtual void without_lock(c10::function_ref<void()> work) = 0;

  // It takes the lock by itself.
  virtual bool is_dtensor(const at::Tensor& tensor) = 0;
  // The result holds until `tensor` is freed or assigned to.
  virtual Sharded unwrap(const at::Tensor& tensor) = 0;
  virtual at::Tensor wrap(const at::Tensor& local, const Handle& spec) = 0;
  // `spelling`, if not null, has this layout: torch has several spellings of one.
  virtual Handle make_spec(const LocalMesh& mesh, const Layout& layout,
                           const Distribution* spelling, const Shape& shape, const Shape& strides,
                           at::ScalarType dtype) = 0;
  // Gives the DTensor `target` the shard, the placements and the shape of `source`.
  virtual void assign(const at::Tensor& target, const at::Tensor& source) = 0;
  // Reduces a Partial that is more than a reduce op, such as an embedding's masked one.
  virtual at::Tensor reduce_foreign(const Distribution& distribution, const at::Tensor& local,
                                    int mesh_dim) = 0;

  // The value of a symbolic size in the call being traced, without a guard.
  virtual std::optional<int64_t> example(const c10::SymInt& size) = 0;
  virtual bool captures_cuda_graph() = 0;
  // Seeds the host's own generators, until the handle is dropped.
  virtual Handle seed_generators(uint64_t seed) = 0;
  virtual bool is_parameter(const at::Tensor& tensor) = 0;
  // Whether a tracer has made this shard. One of any other subclass has values.
  [[nodiscard]] virtual bool is_traced(const at::Tensor& local) const = 0;

  bool strict = false;  // a redistribution that would communicate is an error
};

// The bindings set this when the package is imported.
inline Host* host = nullptr;

// Whether a tensor has memory of its own, as opposed to being a subclass or a tracer's.
inline bool is_ordinary(const at::Tensor& tensor) {
  return !tensor.key_set().has_any(
      c10::DispatchKeySet({c10::DispatchKey::Python, c10::DispatchKey::Functionalize}));
}

[[noreturn]] inline void forbid_in_strict_mode(const std::string& what) {
  throw ShardingError(
      what + ". Strict mode forbids this. Redistribute it yourself, or leave strict mode.");
}

}  // namespace dtensor_rules
