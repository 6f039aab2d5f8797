// The closed set of steps. A step is plain data: csrc/runtime/paths.cpp and frame.cpp run it.
//
// For `x[m _], w[_] -> mean[_]` with both operands at Shard(0) on 2 ranks, a rank's steps are
//
//   x:        Unwrap(S0)  Redistribute(S0 -> S0)
//   w:        Unwrap(S0)  Redistribute(S0 -> R)
//   the call: CallKernel
//   result 0: Scale(1/2)  Redistribute(P -> P)  Wrap(P)
//
// and the adjoint of w's path, which backward runs, is Redistribute(P -> S0), Wrap(S0).
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "plan/moves.h"
#include "plan/plan.h"

namespace dtensor_rules {

// One rank of a mesh.
struct Rank {
  Mesh mesh;
  Coordinate coordinate;
};

// How a tensor lies outside the kernel.
struct Outside {
  Layout layout;
  bool plain = false;  // it is no DTensor
  // Under `local`, the caller has said how it lies along the `unstated` mesh dims, and how its
  // gradient does: that of a replica is whole, except along `terms`.
  bool local = false;
  uint32_t unstated = 0;
  uint32_t terms = 0;
  std::optional<size_t> submesh = std::nullopt;  // the operand whose mesh it lies on

  // How its gradient lies along the unstated mesh dims, where `stated` says so for the others.
  [[nodiscard]] Outside gradient(Layout stated) const;
};

struct Path;

// Takes the shard out of a DTensor. Its adjoint is Wrap.
struct Unwrap {
  Outside from;
};

// Puts a shard into a new DTensor, with strides that are the same on all ranks. Its adjoint is
// Unwrap.
struct Wrap {
  Outside to;
  std::vector<int64_t> dim_order = {};  // in memory, outermost first; empty if contiguous
};

// Copies a shard into the operand that it came from. Its adjoint is Unwrap.
struct WriteBack {};

// Brings a tensor to the kernel's place, or takes it from there. Its adjoint goes the other way,
// and meets the kernel at the dual place.
struct Redistribute {
  bool inward = false;
  Outside outside;
  Place place;
  std::vector<Move> moves;

  Redistribute(const Path& path, const Rank& rank, bool inward, Outside outside, Place place);
  // Whether it sends anything that strict mode forbids.
  [[nodiscard]] bool communicates() const;
};

// Turns a rank's mean into its term of the mean over all ranks. It is its own adjoint.
struct Scale {
  Size share;
  Size total;
};

using TensorStep = std::variant<Unwrap, Wrap, WriteBack, Redistribute, Scale>;

// The steps that take one tensor into the kernel, or out of it. There is one Redistribute.
struct Path {
  std::string label;
  Shape shape;  // global
  int64_t item_bytes = 0;
  std::vector<TensorStep> steps;
  size_t mesh = 0;  // among the call's

  [[nodiscard]] const Redistribute& redistribution() const;
  [[nodiscard]] bool moves() const { return !redistribution().moves.empty(); }
  // The path of the gradient: the adjoints of the steps, in reverse. For a path that leads out,
  // `arrival` says how that gradient lies.
  [[nodiscard]] Path adjoint(const Rank& rank, const Outside& arrival) const;
};

// Gives an int argument, or an element of a list of ints, a value for this rank.
struct SetInt {
  Mention argument;
  bool adds = false;  // to the caller's value
  Size value;

  [[nodiscard]] std::string describe() const;
};

// Gives the kernel an operand's positions along a factor relative to this rank's part of it.
struct Rebase {
  bool clamps = false;  // to the part. Otherwise another rank's index becomes `otherwise`
  std::optional<int64_t> otherwise = std::nullopt;  // nothing for the part's length
  size_t operand = 0;
  std::string label = {};
  FactorShare share = {};

  [[nodiscard]] std::string describe() const;
};

struct Carried;

// One stage of a carry, before a call of the kernel or after it: see carry.h.
struct CarryStep {
  enum class Stage : uint8_t { kProbe, kReceive, kPassOn, kValues, kMap, kBoth, kFold };

  Stage stage = Stage::kReceive;
  std::shared_ptr<const Carried> carried;

  [[nodiscard]] std::string describe() const;
};

// Seeds the generators for each kernel call with a fresh draw, mixed with `stream`.
struct Reseed {
  static constexpr int64_t kSeedBytes = 8;

  int64_t stream = 0;
  std::vector<int> shared_along;  // the mesh dims whose ranks must agree on the draw

  [[nodiscard]] static std::string describe();
};

// What a collective function's backward expects for a result that the ranks share.
enum class Expectation : uint8_t { kUnstated, kWhole, kTerm };

struct CallKernel {
  uint32_t collective_dims = 0;  // a bit for each; if any, the collective function runs instead
  Expectation expects = Expectation::kUnstated;

  [[nodiscard]] std::string describe() const;
};

using CallStep = std::variant<SetInt, Rebase, CarryStep, Reseed, CallKernel>;

}  // namespace dtensor_rules
