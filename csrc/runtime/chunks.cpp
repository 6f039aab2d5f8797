#include "runtime/chunks.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <utility>
#include <vector>

#include "plan/moves.h"
#include "runtime/symbols.h"

namespace dtensor_rules::chunks {
namespace {

bool is_even(const Size& length, const Cut& cut, int64_t ranks) {
  return !cut.parts && length % (cut.pieces * ranks) == 0;
}

// The number and the length of the full pieces, then of a shorter last one.
std::vector<std::pair<Size, Size>> runs(const Size& length, int64_t pieces) {
  if (length % pieces == 0) {
    return {{pieces, length / pieces}};
  }
  const Size piece = ceil_div(length, pieces);
  return {{length / piece, piece}, {1, length % piece}};
}

Size part_length(const Size& length, const Cut& cut, int64_t ranks, int64_t rank) {
  return cut.parts ? cut.parts->lengths[rank] * cut.pieces
                   : local_length(length, 0, {{0, 0, cut.pieces}}, {ranks}, {rank});
}

Size longest_length(const Size& length, const Cut& cut, int64_t ranks) {
  Size longest = part_length(length, cut, ranks, 0);
  for (int64_t rank = 1; cut.parts && rank < ranks; ++rank) {
    longest = max(longest, part_length(length, cut, ranks, rank));
  }
  return longest;
}

at::Tensor narrow(const at::Tensor& tensor, int dim, const Size& start, const Size& length) {
  return tensor.narrow_symint(dim, to_symint(start), to_symint(length));
}

at::Tensor unflatten(const at::Tensor& tensor, int dim, const Shape& sizes) {
  return tensor.unflatten_symint(dim, to_symints(sizes));
}

at::Tensor chunk(const at::Tensor& whole, int dim, int64_t ranks, int64_t rank) {
  const Size length = to_size(whole.sym_size(dim));
  const Size count = chunk_length(length, ranks, rank);
  return narrow(whole, dim, count == 0 ? 0 : ceil_div(length, ranks) * rank, count);
}

at::Tensor concatenate(const std::vector<at::Tensor>& parts, int dim) {
  return parts.size() == 1 ? parts[0] : at::cat(parts, dim);
}

}  // namespace

at::Tensor take(const at::Tensor& whole, const Cut& cut, int64_t ranks, int64_t rank) {
  const int dim = cut.dim;
  const Size length = to_size(whole.sym_size(dim));
  if (is_even(length, cut, ranks)) {
    return unflatten(whole, dim, {cut.pieces, ranks, length / (cut.pieces * ranks)})
        .select(dim + 1, rank)
        .flatten(dim, dim + 1);
  }
  if (cut.parts) {
    const Interval own = part_of(cut, length, ranks, rank);
    const at::Tensor pieces = unflatten(whole, dim, {cut.pieces, length / cut.pieces});
    return narrow(pieces, dim + 1, own.begin, own.length()).flatten(dim, dim + 1);
  }
  if (cut.pieces == 1) {
    return chunk(whole, dim, ranks, rank);
  }
  std::vector<at::Tensor> parts;
  Size start = 0;
  for (const auto& [count, piece] : runs(length, cut.pieces)) {
    const at::Tensor run = unflatten(narrow(whole, dim, start, count * piece), dim, {count, piece});
    parts.push_back(chunk(run, dim + 1, ranks, rank).flatten(dim, dim + 1));
    start = start + count * piece;
  }
  return concatenate(parts, dim);
}

at::Tensor pad(const at::Tensor& part, const Size& length, const Cut& cut, int64_t ranks) {
  if (is_even(length, cut, ranks)) {
    return part;
  }
  Shape shape = to_shape(part.sym_sizes());
  shape[cut.dim] = longest_length(length, cut, ranks) - shape[cut.dim];
  return shape[cut.dim] == 0 ? part
                             : at::cat({part, part.new_zeros_symint(to_symints(shape))}, cut.dim);
}

at::Tensor unpad(const at::Tensor& padded, const Size& length, const Cut& cut, int64_t ranks,
                 int64_t rank) {
  return is_even(length, cut, ranks)
             ? padded
             : narrow(padded, cut.dim, 0, part_length(length, cut, ranks, rank));
}

at::Tensor stack(const at::Tensor& whole, const Cut& cut, int64_t ranks) {
  const int dim = cut.dim;
  const Size length = to_size(whole.sym_size(dim));
  if (!is_even(length, cut, ranks)) {
    std::vector<at::Tensor> parts;
    parts.reserve(ranks);
    for (int64_t rank = 0; rank < ranks; ++rank) {
      parts.push_back(pad(take(whole, cut, ranks, rank), length, cut, ranks));
    }
    return at::stack(parts);
  }
  if (cut.pieces == 1) {
    const at::Tensor grid = unflatten(whole, dim, {ranks, length / ranks});
    return dim == 0 ? grid : grid.movedim(dim, 0);
  }
  return unflatten(whole, dim, {cut.pieces, ranks, length / (cut.pieces * ranks)})
      .movedim(dim + 1, 0)
      .flatten(dim + 1, dim + 2);
}

at::Tensor join(const at::Tensor& stacked, const Size& length, const Cut& cut, int64_t ranks) {
  const int dim = cut.dim;
  if (cut.parts) {
    std::vector<at::Tensor> parts;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const at::Tensor part = unpad(stacked.select(0, rank), length, cut, ranks, rank);
      parts.push_back(unflatten(part, dim, {cut.pieces, cut.parts->lengths[rank]}));
    }
    return at::cat(parts, dim + 1).flatten(dim, dim + 1);
  }
  if (cut.pieces == 1) {
    const at::Tensor padded = (dim == 0 ? stacked : stacked.movedim(0, dim)).flatten(dim, dim + 1);
    return is_even(length, cut, ranks) ? padded : narrow(padded, dim, 0, length);
  }
  if (is_even(length, cut, ranks)) {
    return unflatten(stacked, dim + 1, {cut.pieces, length / (cut.pieces * ranks)})
        .movedim(0, dim + 1)
        .flatten(dim, dim + 2);
  }
  std::vector<at::Tensor> joined;
  Shape starts(ranks);
  for (const auto& [count, piece] : runs(length, cut.pieces)) {
    std::vector<at::Tensor> parts;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const Size share = chunk_length(piece, ranks, rank);
      const at::Tensor part = narrow(stacked.select(0, rank), dim, starts[rank], count * share);
      parts.push_back(unflatten(part, dim, {count, share}));
      starts[rank] = starts[rank] + count * share;
    }
    joined.push_back(at::cat(parts, dim + 1).flatten(dim, dim + 1));
  }
  return concatenate(joined, dim);
}

}  // namespace dtensor_rules::chunks
