#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plan/size.h"

namespace dtensor_rules {

inline constexpr size_t kMaxMeshDims = 16;

using Mesh = std::vector<int64_t>;        // the number of ranks along each mesh dim
using Coordinate = std::vector<int64_t>;  // one rank's place in the mesh

struct Interval {
  Size begin;
  Size end;

  [[nodiscard]] Size length() const { return end - begin; }
};

// Lengths that the caller of `local` has chosen, in place of those of torch.chunk.
struct Parts {
  std::vector<int> mesh_dims;  // that split the dim, outermost first
  Shape lengths;               // by rank along those, in each piece of the dim

  bool operator==(const Parts&) const = default;
  // What a rank is left with by the cuts up to that of `mesh_dim`.
  [[nodiscard]] Interval held(int mesh_dim, const Mesh& mesh, const Coordinate& coordinate) const;
};

// What remains of tensor dim `dim` is chunked into `pieces`, each piece is chunked over the ranks
// of `mesh_dim`, and a rank keeps its chunk of every piece. Chunks are those of torch.chunk, unless
// there are `parts`, which placements cannot state.
struct Cut {
  int dim = 0;
  int mesh_dim = 0;
  int64_t pieces = 1;
  std::shared_ptr<const Parts> parts = nullptr;

  bool operator==(const Cut& other) const {
    return dim == other.dim && mesh_dim == other.mesh_dim && pieces == other.pieces &&
           (parts && other.parts ? *parts == *other.parts : parts == other.parts);
  }
};

// The reduction that the ranks of a mesh dim still owe. Only DTensor can do a kForeign one.
enum class Pending : uint8_t { kNone, kSum, kAverage, kMax, kMin, kProduct, kForeign };

// How a tensor lies on a mesh. A mesh dim has one cut, or a pending reduction, or neither and then
// holds replicas. The cuts of a tensor dim apply in their order here.
struct Layout {
  std::vector<Cut> cuts;
  std::array<Pending, kMaxMeshDims> pending{};

  bool operator==(const Layout&) const = default;
  [[nodiscard]] const Cut* cut_on(int mesh_dim) const;
};

// As torch spells the reduce op.
std::string_view to_string(Pending pending);
// The placements as the command line takes them, such as `S0,P(sum)`.
std::string to_string(const Layout& layout, const Mesh& mesh);

// The length that chunk `index` of `count` has.
Size chunk_length(const Size& length, int64_t count, int64_t index);

// What the rank at `coordinate` holds of a dim of global size `length`.
Size local_length(Size length, int dim, const std::vector<Cut>& cuts, const Mesh& mesh,
                  const Coordinate& coordinate);
Shape local_shape(Shape shape, const Layout& layout, const Mesh& mesh,
                  const Coordinate& coordinate);

// Whether the cuts of a dim of global size `length` give all ranks equal parts of equal pieces.
bool divides_evenly(Size length, int dim, const std::vector<Cut>& cuts, const Mesh& mesh);

// The same distribution with its cuts sorted by dim, then outermost first, so that layouts which
// hold the same elements compare equal. Cuts by mesh dims of one rank come last.
Layout canonical(Layout layout, const Shape& shape, const Mesh& mesh);

// Cuts that select the same elements of evenly divided dims when they apply in the order of their
// mesh dims, which is how placements state them. Nothing if there are no such cuts.
std::optional<std::vector<Cut>> in_mesh_order(std::vector<Cut> cuts, const Mesh& mesh);

}  // namespace dtensor_rules
