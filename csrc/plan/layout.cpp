#include "plan/layout.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "notation/errors.h"

namespace dtensor_rules {
namespace {

// Makes `second` apply before `first`. Each cut takes one digit out of a mixed-radix index, so two
// cuts commute when one digit lies wholly outside the other.
bool exchange(Cut& first, Cut& second, const Mesh& mesh) {
  if (first.parts || second.parts) {
    return false;
  }
  if (first.pieces % (second.pieces * mesh[second.mesh_dim]) == 0) {
    first.pieces /= mesh[second.mesh_dim];
  } else if (second.pieces % first.pieces == 0) {
    second.pieces *= mesh[first.mesh_dim];
  } else {
    return false;
  }
  std::swap(first, second);
  return true;
}

template <typename Predicate>
bool exchange_while(std::vector<Cut>& cuts, const Mesh& mesh, const Predicate& misplaced) {
  for (size_t i = 1; i < cuts.size(); ++i) {
    for (size_t j = i; j > 0 && cuts[j - 1].dim == cuts[j].dim && misplaced(cuts[j - 1], cuts[j]);
         --j) {
      if (!exchange(cuts[j - 1], cuts[j], mesh)) {
        return false;
      }
    }
  }
  return true;
}

// Removes and returns the cuts by mesh dims of one rank, which select everything.
std::vector<Cut> take_idle(std::vector<Cut>& cuts, const Mesh& mesh) {
  std::vector<Cut> idle;
  std::erase_if(cuts, [&](const Cut& cut) {
    if (mesh[cut.mesh_dim] == 1) {
      idle.push_back({cut.dim, cut.mesh_dim, 1});
    }
    return mesh[cut.mesh_dim] == 1;
  });
  std::ranges::sort(idle, {}, &Cut::mesh_dim);
  std::ranges::stable_sort(cuts, {}, &Cut::dim);
  return idle;
}

}  // namespace

Interval Parts::held(int mesh_dim, const Mesh& mesh, const Coordinate& coordinate) const {
  int64_t first = 0;
  int64_t count = std::ssize(lengths);
  for (const int outer : mesh_dims) {
    count /= mesh[outer];
    first += coordinate[outer] * count;
    if (outer == mesh_dim) {
      break;
    }
  }
  const auto own = lengths.begin() + first;
  const Size begin = std::accumulate(lengths.begin(), own, Size(0));
  return {begin, std::accumulate(own, own + count, begin)};
}

const Cut* Layout::cut_on(int mesh_dim) const {
  const auto found = std::ranges::find(cuts, mesh_dim, &Cut::mesh_dim);
  return found == cuts.end() ? nullptr : &*found;
}

std::string_view to_string(Pending pending) {
  constexpr std::array<std::string_view, 7> kWords = {"none", "sum",     "avg",    "max",
                                                      "min",  "product", "foreign"};
  return kWords.at(static_cast<size_t>(pending));
}

std::string to_string(const Layout& layout, const Mesh& mesh) {
  std::vector<std::string> words;
  for (size_t mesh_dim = 0; mesh_dim < mesh.size(); ++mesh_dim) {
    const Pending pending = layout.pending[mesh_dim];
    words.push_back(pending == Pending::kNone ? "R" : concat("P(", to_string(pending), ")"));
  }
  for (const Cut& cut : in_mesh_order(layout.cuts, mesh).value_or(layout.cuts)) {
    words[cut.mesh_dim] = concat("S", cut.dim, cut.pieces > 1 ? concat("/", cut.pieces) : "");
    if (cut.parts && cut.mesh_dim == cut.parts->mesh_dims.back()) {
      words[cut.mesh_dim] += concat(
          "[", join(cut.parts->lengths, "+", [](const Size& part) { return concat(part); }), "]");
    }
  }
  return join(words, ",", [](const std::string& word) { return word; });
}

Size chunk_length(const Size& length, int64_t count, int64_t index) {
  Size full = ceil_div(length, count);
  if (index == 0) {
    return full;
  }
  const Size rest = length - full * index;
  if (!length.example()) {
    return max(min(rest, full), 0);
  }
  // Guards keep the expression simple. Tracing takes many times as long with min and max in a size.
  if (!(full > rest)) {
    return full;
  }
  return rest > 0 ? rest : 0;
}

Size local_length(Size length, int dim, const std::vector<Cut>& cuts, const Mesh& mesh,
                  const Coordinate& coordinate) {
  for (const Cut& cut : cuts) {
    if (cut.dim != dim) {
      continue;
    }
    const auto share = [&](const Size& piece) {
      return chunk_length(piece, mesh[cut.mesh_dim], coordinate[cut.mesh_dim]);
    };
    if (cut.parts) {
      length = cut.parts->held(cut.mesh_dim, mesh, coordinate).length() * cut.pieces;
    } else if (cut.pieces == 1) {
      length = share(length);
    } else if (length > 0) {
      const Size piece = ceil_div(length, cut.pieces);
      length = length / piece * share(piece) + share(length % piece);
    }
  }
  return length;
}

Shape local_shape(Shape shape, const Layout& layout, const Mesh& mesh,
                  const Coordinate& coordinate) {
  for (int dim = 0; std::cmp_less(dim, shape.size()); ++dim) {
    shape[dim] = local_length(shape[dim], dim, layout.cuts, mesh, coordinate);
  }
  return shape;
}

bool divides_evenly(Size length, int dim, const std::vector<Cut>& cuts, const Mesh& mesh) {
  for (const Cut& cut : cuts) {
    if (cut.dim == dim) {
      if (cut.parts || !(length % (cut.pieces * mesh[cut.mesh_dim]) == 0)) {
        return false;
      }
      length = length / mesh[cut.mesh_dim];
    }
  }
  return true;
}

Layout canonical(Layout layout, const Shape& shape, const Mesh& mesh) {
  const std::vector<Cut> idle = take_idle(layout.cuts, mesh);
  exchange_while(layout.cuts, mesh, [&](const Cut& first, const Cut& second) {
    return first.pieces % (second.pieces * mesh[second.mesh_dim]) == 0 &&
           divides_evenly(shape[first.dim], first.dim, layout.cuts, mesh);
  });
  layout.cuts.insert(layout.cuts.end(), idle.begin(), idle.end());
  return layout;
}

std::optional<std::vector<Cut>> in_mesh_order(std::vector<Cut> cuts, const Mesh& mesh) {
  const std::vector<Cut> idle = take_idle(cuts, mesh);
  if (!exchange_while(cuts, mesh, [](const Cut& first, const Cut& second) {
        return first.mesh_dim > second.mesh_dim;
      })) {
    return std::nullopt;
  }
  cuts.insert(cuts.end(), idle.begin(), idle.end());
  return cuts;
}

}  // namespace dtensor_rules
