#include "runtime/collectives.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <bit>
#include <cstdint>
#include <numeric>
#include <utility>

#include "runtime/symbols.h"

namespace dtensor_rules::collectives {
namespace {

thread_local bool running = false;

c10::OperatorHandle functional(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("_c10d_functional::" + name).c_str(), "");
}

// Calls are boxed, since torch versions differ in the type of the group's name, and in the optional
// arguments behind it.
template <typename... Options>
at::Tensor send(const c10::OperatorHandle& op, const LocalMesh& mesh, int mesh_dim,
                const at::Tensor& tensor, const Options&... options) {
  static const c10::OperatorHandle wait = functional("wait_tensor");
  const bool backward = mesh.witness && torch::autograd::get_current_graph_task_id() >= 0;
  torch::jit::Stack stack{backward ? after_witness(tensor, mesh) : tensor, options...,
                          mesh.groups.at(mesh_dim)};
  for (const c10::Argument& rest : c10::ArrayRef(op.schema().arguments()).slice(stack.size())) {
    stack.push_back(rest.default_value().value_or(c10::IValue()));
  }
  running = true;
  const auto reset = c10::make_scope_exit([] { running = false; });
  host->without_lock([&] {
    op.callBoxed(stack);
    wait.callBoxed(stack);
  });
  at::Tensor arrived = std::move(stack[0]).toTensor();
  if (mesh.witnesses_all) {
    show_witness(arrived, mesh);
  }
  return arrived;
}

// What both gloo and NCCL take.
bool is_native(at::ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16 || type == at::kFloat || type == at::kDouble ||
         type == at::kChar || type == at::kByte || type == at::kInt || type == at::kLong;
}

bool is_empty(const at::Tensor& tensor) {
  return to_size(tensor.sym_numel()) == 0;
}

// Moves the elements of `tensor` unchanged, and returns what arrives in the given shape.
template <typename Send>
at::Tensor copy(const at::Tensor& tensor, c10::SymIntArrayRef shape, const Send& send) {
  if (is_empty(tensor)) {
    return tensor.new_empty_symint(shape);
  }
  const at::ScalarType type = tensor.scalar_type();
  const bool lazy = tensor.is_conj() || tensor.is_neg();
  const at::Tensor dense = (lazy ? tensor.resolve_conj().resolve_neg() : tensor).contiguous();
  if (is_native(type)) {
    return send(dense.dim() == 0 ? dense.view(-1) : dense).view_symint(shape);
  }
  if (type == at::kBool) {
    return send(dense.view(-1).to(at::kByte)).to(type).view_symint(shape);
  }
  // The new axis has a stride of one even if the tensor has a single element.
  return send(dense.unsqueeze(-1).view(at::kByte).view(-1)).view(type).view_symint(shape);
}

// Turns the bits of floats into integers of the same order, and back.
at::Tensor flip_negatives(const at::Tensor& bits) {
  const int64_t magnitude = bits.element_size() == 8 ? INT64_MAX : INT32_MAX;
  return bits.bitwise_xor(magnitude).where(bits.lt(0), bits);
}

// gloo and NCCL both drop a NaN in some comparisons. As integers, it can be made the winner.
template <typename Send>
at::Tensor reduce_extreme(const at::Tensor& tensor, Pending op, const Send& send) {
  const bool wide = tensor.scalar_type() == at::kDouble;
  const at::ScalarType floats = wide ? at::kDouble : at::kFloat;
  const at::Tensor values = tensor.to(floats).resolve_neg().contiguous();
  const int64_t top = wide ? INT64_MAX : INT32_MAX;
  const at::Tensor keys = flip_negatives(values.view(wide ? at::kLong : at::kInt))
                              .masked_fill(values.isnan(), op == Pending::kMax ? top : -top);
  return flip_negatives(send(keys, std::string(to_string(op))))
      .view(floats)
      .to(tensor.scalar_type());
}

template <typename Send>
at::Tensor reduce(const at::Tensor& tensor, Pending op, int64_t ranks, const Send& send) {
  const at::ScalarType type = tensor.scalar_type();
  // gloo has no average, and the sum may overflow where the average does not. Scaling by a power of
  // two first is exact, except for the smallest numbers of a dtype with few exponent bits.
  if (op == Pending::kAverage && (tensor.is_floating_point() || tensor.is_complex())) {
    const double scale = 1.0 / static_cast<double>(std::bit_ceil(static_cast<uint64_t>(ranks)));
    const bool narrow = tensor.element_size() <= 2 && type != at::kBFloat16;
    return reduce((narrow ? tensor.to(at::kFloat) : tensor).mul(scale), Pending::kSum, ranks, send)
        .div(scale * static_cast<double>(ranks))
        .to(type);
  }
  if (op == Pending::kAverage) {
    return reduce(tensor.to(at::kLong), Pending::kSum, ranks, send).div(ranks, "trunc").to(type);
  }
  if ((op == Pending::kMax || op == Pending::kMin) && tensor.is_floating_point()) {
    return reduce_extreme(tensor, op, send);
  }
  const std::string name(to_string(op));
  if (is_native(type)) {
    return send(tensor.contiguous(), name);
  }
  if (tensor.is_complex()) {
    if (op != Pending::kSum) {
      throw ShardingError(
          concat("complex tensors have no ", name, " over ranks. Only sums are possible."));
    }
    return at::view_as_complex(send(at::view_as_real(tensor.resolve_conj()).contiguous(), name));
  }
  if (type == at::kBool) {
    const bool any = op == Pending::kSum || op == Pending::kMax;
    return send(tensor.to(at::kByte).contiguous(), any ? "max" : "min").to(type);
  }
  return send(tensor.to(tensor.is_floating_point() ? at::kFloat : at::kLong).contiguous(), name)
      .to(type);
}

}  // namespace

at::Tensor all_gather(const at::Tensor& tensor, const LocalMesh& mesh, int mesh_dim) {
  static const c10::OperatorHandle op = functional("all_gather_into_tensor");
  const int64_t ranks = mesh.mesh[mesh_dim];
  at::SymDimVector shape{c10::SymInt(ranks)};
  shape.append(tensor.sym_sizes().begin(), tensor.sym_sizes().end());
  return copy(tensor, shape,
              [&](const at::Tensor& dense) { return send(op, mesh, mesh_dim, dense, ranks); });
}

at::Tensor all_to_all(const at::Tensor& stacked, const LocalMesh& mesh, int mesh_dim) {
  static const c10::OperatorHandle op = functional("all_to_all_single");
  const int64_t ranks = mesh.mesh[mesh_dim];
  const std::vector<int64_t> ones(ranks, 1);
  return copy(stacked, stacked.sym_sizes(), [&](const at::Tensor& dense) {
    return send(op, mesh, mesh_dim, dense.view({ranks, -1}), ones, ones);
  });
}

// A rank may have nothing to send or to get. In a trace it sends itself an element of `empty`,
// the one op that is never merged with its like. So the compiler can neither drop the collective
// nor take it for another one. The fake backend too needs an element, to make up what arrives.
at::Tensor exchange(const at::Tensor& rows, const Shape& sent, const Shape& received,
                    const LocalMesh& mesh, int mesh_dim) {
  static const c10::OperatorHandle op = functional("all_to_all_single");
  Shape shape = to_shape(rows.sym_sizes());
  const at::ScalarType type = rows.scalar_type();
  Size row = is_native(type) ? 1 : rows.element_size();
  for (size_t dim = 1; dim < shape.size(); ++dim) {
    row = row * shape[dim];
  }
  shape[0] = std::accumulate(received.begin(), received.end(), Size(0));
  if (row == 0) {
    return rows.new_empty_symint(to_symints(shape));
  }
  at::Tensor flat = rows.resolve_conj().resolve_neg().contiguous().view(-1);
  if (is_empty(flat)) {
    flat = flat.new_empty({0}, is_native(type) ? type : at::kByte);
  } else if (!is_native(type)) {
    flat = type == at::kBool ? flat.to(at::kByte) : flat.unsqueeze(-1).view(at::kByte).view(-1);
  }
  const int64_t own = mesh.coordinate[mesh_dim];
  const bool padded = mesh.witness || (is_empty(flat) && shape[0] > 0);
  // The counts in elements, and where this rank's own begin.
  const auto count = [&](const Shape& counts) {
    std::pair<std::vector<c10::SymInt>, c10::SymInt> found{{}, 0};
    for (int64_t rank = 0; rank < std::ssize(counts); ++rank) {
      found.first.push_back(to_symint(counts[rank] * row + (padded && rank == own ? 1 : 0)));
      found.second += rank < own ? found.first.back() : 0;
    }
    return found;
  };
  const auto [outgoing, out_at] = count(sent);
  const auto [incoming, in_at] = count(received);
  if (padded) {
    const at::Tensor unique = after_witness(at::empty({1}, flat.options()), mesh);
    flat = at::cat({flat.slice_symint(0, 0, out_at), unique, flat.slice_symint(0, out_at)});
  }
  flat = send(op, mesh, mesh_dim, flat, incoming, outgoing);
  if (padded) {
    show_witness(flat, mesh);
    flat = at::cat({flat.slice_symint(0, 0, in_at), flat.slice_symint(0, in_at + 1)});
  }
  if (!is_native(type)) {
    flat = type == at::kBool || is_empty(flat) ? flat.to(type) : flat.view(type);
  }
  return flat.view_symint(to_symints(shape));
}

at::Tensor all_reduce(const at::Tensor& tensor, Pending op, const LocalMesh& mesh, int mesh_dim) {
  static const c10::OperatorHandle handle = functional("all_reduce");
  if (is_empty(tensor)) {
    return tensor.clone();
  }
  return reduce(tensor, op, mesh.mesh[mesh_dim],
                [&](const at::Tensor& dense, const std::string& name) {
                  return send(handle, mesh, mesh_dim, dense, name);
                });
}

at::Tensor reduce_scatter(const at::Tensor& stacked, Pending op, const LocalMesh& mesh,
                          int mesh_dim) {
  static const c10::OperatorHandle handle = functional("reduce_scatter_tensor");
  if (is_empty(stacked)) {
    return stacked.select(0, 0).clone();
  }
  const int64_t ranks = mesh.mesh[mesh_dim];
  return reduce(stacked, op, ranks,
                [&](const at::Tensor& dense, const std::string& name) {
                  return send(handle, mesh, mesh_dim, dense, name, ranks);
                })
      .select(0, 0);
}

void show_witness(const at::Tensor& tensor, const LocalMesh& mesh) {
  if (mesh.witness) {
    const at::Tensor bit = tensor.reshape(-1).slice(0, 0, 1).ne(0).any();
    *mesh.witness = mesh.witness->defined() ? mesh.witness->logical_and(bit) : bit;
  }
}

at::Tensor after_witness(const at::Tensor& tensor, const LocalMesh& mesh) {
  if (!mesh.witness || !mesh.witness->defined()) {
    return tensor;
  }
  const at::AutoDispatchBelowADInplaceOrView untracked;
  return tensor.where(mesh.witness->to(tensor.device()), tensor);
}

bool is_running() {
  return running;
}

}  // namespace dtensor_rules::collectives
