#include "plan/halo.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace dtensor_rules {
namespace {

// Guards keep a symbolic size simpler than min does.
Size least(const Size& a, const Size& b) {
  return a > b ? b : a;
}

// The ranks before a source need a head of its part, and those after it a tail. The hops go from
// the innermost mesh dim outwards. So after them a rank holds, from each source in its own block of
// `span` ranks, what the ranks need that have its place in any block.
class Router {
 public:
  Router(const Halo& halo, const Mesh& mesh) {
    for (int64_t rank = 0; rank < halo.line.count(mesh); ++rank) {
      own_.push_back(halo.own(mesh, rank));
      widened_.push_back(widen(own_.back(), halo.before, halo.after, halo.length));
    }
  }

  // The nearest of those ranks needs the most.
  [[nodiscard]] Size need(int64_t source, bool tail, int64_t span, int64_t holder) const {
    int64_t rank = source - source % span + holder % span;
    const int64_t step = tail ? span : -span;
    rank += (tail ? rank > source : rank < source) ? 0 : step;
    for (; rank >= 0 && rank < std::ssize(own_); rank += step) {
      if (own_[rank].length() > 0) {
        const Size rows = tail ? own_[source].end - widened_[rank].begin
                               : widened_[rank].end - own_[source].begin;
        return rows > 0 ? least(rows, own_[source].length()) : 0;
      }
    }
    return 0;
  }

 private:
  std::vector<Interval> own_;
  std::vector<Interval> widened_;
};

struct Parcel {
  int64_t source = 0;
  bool tail = false;
  Interval rows;  // of what the rank holds
};

}  // namespace

int64_t Line::count(const Mesh& mesh) const {
  int64_t ranks = 1;
  for (const int mesh_dim : mesh_dims) {
    ranks *= mesh[mesh_dim];
  }
  return ranks;
}

int64_t Line::index(const Mesh& mesh, const Coordinate& coordinate) const {
  int64_t place = 0;
  for (const int mesh_dim : mesh_dims) {
    place = place * mesh[mesh_dim] + coordinate[mesh_dim];
  }
  return place;
}

Coordinate Line::coordinate(const Mesh& mesh, int64_t index) const {
  Coordinate found(mesh.size());
  for (const int mesh_dim : innermost_first()) {
    found[mesh_dim] = index % mesh[mesh_dim];
    index /= mesh[mesh_dim];
  }
  return found;
}

Interval Line::part(const Size& length, const Mesh& mesh, int64_t index) const {
  if (!lengths.empty()) {
    return Parts{mesh_dims, lengths}.held(mesh_dims.back(), mesh, coordinate(mesh, index));
  }
  Size begin = 0;
  Size held = length;
  int64_t inner = count(mesh);
  for (const int mesh_dim : mesh_dims) {
    inner /= mesh[mesh_dim];
    const int64_t chunk = index / inner % mesh[mesh_dim];
    const Size share = chunk_length(held, mesh[mesh_dim], chunk);
    begin = begin + (share > 0 ? ceil_div(held, mesh[mesh_dim]) * chunk : held);
    held = share;
  }
  return {begin, begin + held};
}

Interval widen(const Interval& own, const Size& before, const Size& after, const Size& length) {
  if (!(own.length() > 0)) {
    return own;
  }
  return {own.begin > before ? own.begin - before : 0,
          length - own.end > after ? own.end + after : length};
}

bool Halo::is_at_hand(const Layout& layout) const {
  return std::ranges::count(layout.cuts, dim, &Cut::dim) == 0 &&
         std::ranges::all_of(line.mesh_dims, [&](int mesh_dim) {
           return layout.cut_on(mesh_dim) == nullptr &&
                  layout.pending.at(mesh_dim) == Pending::kNone;
         });
}

double Halo::rows_sent(const Mesh& mesh) const {
  const int64_t ranks = line.count(mesh);
  const double part = std::ceil(length.weight() / static_cast<double>(ranks));
  double most = 0;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const double tails = part * static_cast<double>(ranks - 1 - rank);
    const double heads = part * static_cast<double>(rank);
    // The ranks beyond a neighbour need less of this part, by the parts in between.
    most = std::max(most, std::min(before.weight(), tails) + std::min(after.weight(), heads));
  }
  return most;
}

std::vector<Hop> find_hops(const Halo& halo, const Mesh& mesh, int64_t index) {
  const Router router(halo, mesh);
  Size held = halo.own(mesh, index).length();
  std::vector<Parcel> parcels{{index, false, {0, held}}, {index, true, {0, held}}};
  std::vector<Hop> hops;
  int64_t stride = 1;
  for (const int mesh_dim : halo.line.innermost_first()) {
    const int64_t ranks = mesh[mesh_dim];
    const int64_t span = stride * ranks;
    Hop hop{mesh_dim, held, {}, Shape(ranks), Shape(ranks)};
    for (int64_t peer = 0; peer < ranks; ++peer) {
      for (const auto& [source, tail, rows] : parcels) {
        if (const Size count = router.need(source, tail, span, peer * stride + index % stride);
            count > 0) {
          hop.rows.push_back(tail ? Interval{rows.end - count, rows.end}
                                  : Interval{rows.begin, rows.begin + count});
          hop.sent[peer] = hop.sent[peer] + count;
        }
      }
    }
    parcels.clear();
    held = 0;
    for (int64_t place = 0; place < span; ++place) {
      for (const bool tail : {false, true}) {
        const int64_t source = index - index % span + place;
        if (const Size count = router.need(source, tail, span, index); count > 0) {
          parcels.push_back({source, tail, {held, held + count}});
          hop.received[place / stride] = hop.received[place / stride] + count;
          held = held + count;
        }
      }
    }
    hops.push_back(std::move(hop));
    stride = span;
  }
  return hops;
}

}  // namespace dtensor_rules
