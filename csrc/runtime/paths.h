// Runs the steps of one tensor. Autograd sees none of this: see boundary.h.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/host.h"

namespace dtensor_rules {

// The mesh of a DTensor under `local`, which has some of the dims of the call's.
struct Submesh {
  std::shared_ptr<LocalMesh> mesh;
  std::vector<int> mesh_dims;  // of the call's mesh, for each of its own

  // A layout on this mesh as one on the call's, and the other way round.
  [[nodiscard]] Layout extended(const Layout& layout) const;
  [[nodiscard]] Layout restricted(const Layout& layout) const;
};

// What all the paths of a program share.
struct Site {
  std::string name;  // of the op or function
  std::shared_ptr<LocalMesh> mesh;
  std::vector<std::shared_ptr<Distribution>> spellings;  // the operands', without repeats
  std::map<size_t, Submesh> submeshes = {};              // by operand
};

// A path, and what its earlier runs have worked out.
class BoundPath {
 public:
  BoundPath(std::shared_ptr<const Path> path, std::shared_ptr<const Site> site);
  BoundPath(Path path, std::shared_ptr<const Site> site)
      : BoundPath(std::make_shared<Path>(std::move(path)), std::move(site)) {}

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const Site& site() const { return *site_; }
  [[nodiscard]] bool inward() const { return path_.redistribution().inward; }
  [[nodiscard]] bool moves() const { return moves_; }

  // Gives the shard at the kernel's place, without history. Autograd notices a later write to the
  // tensor if it has saved that shard.
  at::Tensor enter(const Sharded& given);
  // Gives a new tensor without history, or `target` for a write-back. With `strides`, the result
  // has those and keeps the shard's memory.
  at::Tensor leave(const at::Tensor& local, const Sharded* target = nullptr,
                   const Shape* strides = nullptr);

  // `arrival` is the gradient's distribution if this path leads out, and null if that is plain.
  std::shared_ptr<BoundPath> adjoint(const Distribution* arrival);

 private:
  struct Run;

  std::shared_ptr<const Path> owner_;
  const Path& path_;
  std::shared_ptr<const Site> site_;
  bool moves_;
  Shape shard_shape_;  // that an operand must have if it is to move

  Handle spec_;
  at::ScalarType spec_dtype_ = at::ScalarType::Undefined;
  std::shared_ptr<BoundPath> adjoint_;
  int64_t adjoint_for_ = 0;
};

// The shard that `tensor`, of global `shape`, would have in another layout.
at::Tensor redistribute(const Sharded& tensor, const Shape& shape, const Layout& layout);

// `tensor` without its history, counting its versions together with `twin`.
at::Tensor alias(const at::Tensor& tensor, const at::Tensor& twin);
// Makes a write to either tensor count as one to both.
void count_versions_with(const at::Tensor& tensor, const at::Tensor& twin);

}  // namespace dtensor_rules
