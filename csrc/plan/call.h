#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "plan/layout.h"

namespace dtensor_rules {

inline constexpr int kNotInList = -1;

// What the kernel does with a tensor argument.
enum class Access : uint8_t {
  kRead,
  kMutate,
  kConst,    // reads it, whatever the schema or the version counter says
  kScratch,  // may overwrite it, and nobody reads it afterwards
};

struct TensorArgument {
  std::string name;        // in the rule
  std::string parameter;   // in the signature
  int index = kNotInList;  // in its list argument
  int list_length = 0;
  Shape shape;  // global
  int64_t item_bytes = 0;
  Layout layout;
  Access access = Access::kRead;
  bool derives_gradient = false;  // its gradient's layout must follow from this plan
  bool plain = false;             // it is no DTensor
  bool admitted = true;  // false for a plain tensor that nothing says is equal on all ranks
  size_t first = 0;      // the first tensor of the call that is this very tensor
  bool floating = false;
  size_t mesh = 0;  // among the call's
  // Under `local`, a bit for each mesh dim that its placements say nothing of, and for those of
  // them along which each rank keeps its term of the gradient.
  uint32_t unstated = 0;
  uint32_t terms = 0;
  bool on_submesh = false;  // it is a DTensor of another mesh, whose dims the call's has too

  [[nodiscard]] bool mutated() const { return access == Access::kMutate; }
  [[nodiscard]] std::string label() const {
    return index == kNotInList ? parameter : parameter + "[" + std::to_string(index) + "]";
  }
};

// What the callee returns for one result of the rule. Without a schema, that is kUnknown.
enum class ResultKind : uint8_t { kTensor, kList, kUnknown };

// Whether a call returns the results marked `last`. Otherwise they are None, or left out.
struct LastResults {
  bool wanted = true;
  bool omitted = false;
};

// What `local` says of a call. A plain tensor then comes with this rank's shape: see parts.h.
struct Local {
  using Target = std::variant<std::string, int>;  // a factor, or a dim of the first operand

  std::vector<std::string> names;             // by mesh dim
  std::vector<std::optional<Target>> splits;  // likewise
  std::optional<uint32_t> summed;             // a bit for each mesh dim of `sum_gradients`
  // By tensor, then by rank along the mesh dims of `splits`. Empty if the ranks' shapes are alike.
  std::vector<std::vector<Shape>> shapes;
};

// All that a plan may depend on. Every rank knows the same Call, so every rank makes the same plan.
struct Call {
  std::vector<Mesh> meshes;              // only under `zip` may there be several
  std::vector<TensorArgument> tensors;   // None is left out
  std::map<std::string, Size> integers;  // that the rule names, by label; None is left out
  std::set<std::string> numbers;         // arguments that hold a number in the place of a tensor
  std::vector<ResultKind> results;
  std::string whole_because;       // if not empty, why nothing may be split
  bool any_shapes = false;         // no tensor is held against its pattern
  bool is_op = false;              // it runs below autograd, and its schema can be trusted
  bool declares_writes = false;    // it writes only where `access` says so
  bool derives_gradients = false;  // of any tensor; the plan fills this in
  bool zipped = false;             // each element of the lists is a problem of its own
  bool split_alike = false;        // a mesh dim splits either all of those problems or none
  LastResults last = {};
  std::optional<Local> local = std::nullopt;
};

}  // namespace dtensor_rules
