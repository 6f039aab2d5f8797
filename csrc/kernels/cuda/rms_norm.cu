#include "kernels/rms_norm.h"

#include <algorithm>

#include "kernels/cuda/teams.cuh"
#include "kernels/row_scale.h"

namespace dtensor_rules::kernels {
namespace gpu {
namespace {

// Each team sums the weight gradient of its rows into a row of the workspace, and a second kernel
// adds those rows in order. Without atomics, every run gives the same bits. The grid is about as
// large as a GPU holds at once, and small enough that the workspace is little beside x.
constexpr int64_t kMaxWeightGradBlocks = 512;
constexpr int64_t kMinRowsPerTeam = 4;

template <typename W, int N>
__device__ __forceinline__ Lanes<Acc<W>, N> load_weight(const RmsNormInputs& in, int64_t at) {
  if (in.weight != nullptr) {
    return load<N>(static_cast<const W*>(in.weight) + at);
  }
  Lanes<Acc<W>, N> ones;
  for_lanes<N>([&](int i) { ones[i] = 1; });
  return ones;
}

// A thread's `sums` of its share of a row, taken again in float64 if they need it. Threads decide
// each for itself, so no barrier depends on data. Without `grads`, the dot is zero.
template <typename T, typename W, int N>
__device__ __forceinline__ RmsNormSums<double> widen_sums(RmsNormSums<Acc<T>> sums,
                                                          const RmsNormInputs& in,
                                                          const Share<RowTeam, N>& share,
                                                          const T* xs, const T* grads) {
  if (!needs_float64(sums, in)) {
    return {sums.squares, sums.dot};
  }
  RmsNormSums<double> wide{};
  // Element by element, which takes few registers from the common path.
#pragma unroll 1
  for (int64_t pack = RowTeam::rank(); pack < share.packs; pack += RowTeam::size()) {
#pragma unroll 1
    for (int64_t at = pack * N; at < (pack + 1) * N; ++at) {
      const double x = load<1>(xs + at)[0];
      wide.squares += x * x;
      if (grads != nullptr) {
        wide.dot += x * load<1>(grads + at)[0] * load_weight<W, 1>(in, at)[0];
      }
    }
  }
  return wide;
}

template <typename T, typename W, int N>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) rms_norm_kernel(RmsNormArgs args) {
  const RmsNormInputs& in = args.in;
  for_each_line<RowTeam, N>(in.rows, in.cols, 1, [&](int64_t row, auto share) {
    Held<T, N> xs(share, row_of<T>(in.x, row));
    if (args.residual.data != nullptr) {
      xs.add_into(share, {share, row_of<T>(args.residual, row)}, row_of<T>(args.sum, row));
    }
    double squares = 0;
    if (const auto* given = static_cast<const double*>(args.split.given)) {
      squares = given[row];
    } else {
      Acc<T> own = 0;
      share.for_each([&](int slot, int64_t at) {
        const auto x = xs(slot, at);
        own += sum_lanes<N>([&](int i) { return x[i] * x[i]; });
      });
      squares = widen_sums<T, W, N>({own, 0}, in, share, xs.line(), nullptr).squares;
      squares = RowTeam::reduce(squares, Sum{});
    }
    if (auto* measured = static_cast<double*>(args.split.measured)) {
      if (share.leads()) {
        measured[row] = squares;
      }
      return;
    }
    const Acc<T> scale = row_scale<Acc<T>>({squares, 0}, in).scale;
    T* out = row_of<T>(args.out, row);
    share.for_each([&](int slot, int64_t at) {
      const auto x = xs(slot, at);
      const auto weight = load_weight<W, N>(in, at);
      store<N>(out + at, [&](int i) { return x[i] * scale * weight[i]; });
    });
  });
}

// A thread's columns of its team's row of the workspace: those of its held packs in registers, the
// rest in place. Does nothing without a workspace.
template <typename A, int N>
class ColumnSums {
 public:
  __device__ __forceinline__ ColumnSums(A* workspace, int64_t cols)
      : share_{workspace == nullptr ? 0 : cols / N, 1} {
    if (workspace != nullptr) {
      row_ = workspace + (((int64_t{blockIdx.x} * RowTeam::teams()) + RowTeam::team()) * cols);
    }
    share_.for_each([&](int slot, int64_t at) {
      if (slot == kHeldPacks<N>) {
        store<N>(row_ + at, [](int /*lane*/) { return A{0}; });
      }
    });
  }

  template <typename F>
  __device__ __forceinline__ void add(int slot, int64_t at, const F& term) {
    if (slot < kHeldPacks<N>) {
      for_lanes<N>([&](int i) { held_[slot][i] += term(i); });
    } else if (row_ != nullptr) {
      const auto sums = load<N>(row_ + at);
      store<N>(row_ + at, [&](int i) { return sums[i] + term(i); });
    }
  }

  __device__ __forceinline__ void finish() const {
    share_.for_each_held(
        [&](int slot, int64_t at) { store<N>(row_ + at, [&](int i) { return held_[slot][i]; }); });
  }

 private:
  Share<RowTeam, N> share_;
  A* row_ = nullptr;
  Lanes<A, N> held_[kPacksPerThread]{};
};

template <typename T, typename W, int N>
__global__ void __launch_bounds__(kMaxTeamThreads, 1)
    rms_norm_backward_kernel(RmsNormBackwardArgs args, Acc<T>* workspace) {
  using A = Acc<T>;
  const RmsNormInputs& in = args.in;
  ColumnSums<A, N> grad_weight(workspace, in.cols);
  for_each_line<RowTeam, N>(in.rows, in.cols, 1, [&](int64_t row, auto share) {
    const Held<T, N> xs(share, row_of<T>(in.x, row));
    const Held<T, N> grads(share, row_of<T>(args.grad, row));
    RmsNormSums<double> sums{};
    if (const auto* given = static_cast<const RmsNormSums<double>*>(args.split.given)) {
      sums = given[row];
    } else {
      RmsNormSums<A> own{};
      share.for_each([&](int slot, int64_t at) {
        const auto x = xs(slot, at);
        const auto grad = grads(slot, at);
        const auto weight = load_weight<W, N>(in, at);
        own.squares += sum_lanes<N>([&](int i) { return x[i] * x[i]; });
        own.dot += sum_lanes<N>([&](int i) { return grad[i] * weight[i] * x[i]; });
      });
      sums = widen_sums<T, W, N>(own, in, share, xs.line(), grads.line());
      sums = {RowTeam::reduce(sums.squares, Sum{}), RowTeam::reduce(sums.dot, Sum{})};
    }
    if (auto* measured = static_cast<RmsNormSums<double>*>(args.split.measured)) {
      if (share.leads()) {
        measured[row] = sums;
      }
      return;
    }
    const RowScale<A> by = row_scale<A>(sums, in);
    T* grad_x = row_of<T>(args.grad_x, row);
    share.for_each([&](int slot, int64_t at) {
      const auto x = xs(slot, at);
      const auto grad = grads(slot, at);
      const auto weight = load_weight<W, N>(in, at);
      const auto other = args.grad_sum.data == nullptr
                             ? Lanes<A, N>{}
                             : load<N>(row_of<T>(args.grad_sum, row) + at);
      store<N>(grad_x + at, [&](int i) {
        return (((grad[i] * weight[i]) - (x[i] * by.scale * by.projection)) * by.scale) + other[i];
      });
      grad_weight.add(slot, at, [&](int i) { return grad[i] * (x[i] * by.scale); });
    });
  });
  grad_weight.finish();
}

template <typename W>
__global__ void __launch_bounds__(kMaxTeamThreads, 1)
    sum_columns_kernel(const Acc<W>* matrix, int64_t rows, int64_t cols, W* sums) {
  for_each_line<ColumnTeam, 1>(cols, rows, cols, [&](int64_t col, auto share) {
    double sum = 0;
    share.for_each([&](int /*slot*/, int64_t at) { sum += matrix[at + col]; });
    sum = ColumnTeam::reduce(sum, Sum{});
    if (share.leads()) {
      store<1>(sums + col, [&](int /*lane*/) { return static_cast<Acc<W>>(sum); });
    }
  });
}

// Calls `f(T{}, W{}, Width<N>{}, geometry)`.
template <typename F, typename... Operands>
void visit_rows(const RmsNormInputs& in, const F& f, const Operands&... operands) {
  Dtypes::visit(in.dtype, in.weight_dtype, [&]<typename T, typename W>(T element, W weight) {
    const bool full = in.cols % kFullPack<T> == 0 && is_aligned(in.weight) &&
                      rows_aligned<T>(in.rows, in.x, operands...);
    visit_width<T>(full, [&](auto width) {
      f(element, weight, width, RowTeam::geometry(in.rows, in.cols / width.value));
    });
  });
}

// The same, and with the number of rows in the workspace.
template <typename F>
void visit_backward(const RmsNormBackwardArgs& args, const F& f) {
  const auto with_workspace = [&](auto element, auto weight, auto width, Geometry geometry) {
    int64_t teams = 0;
    if (args.grad_weight != nullptr) {
      geometry.blocks = std::min(ceil_div(geometry.blocks, kMinRowsPerTeam), kMaxWeightGradBlocks);
      teams = geometry.blocks * geometry.block.y;
    }
    f(element, weight, width, geometry, teams);
  };
  visit_rows(args.in, with_workspace, args.grad, args.grad_x, args.grad_sum);
}

CudaError run(const RmsNormArgs& args, CudaContext context) {
  const auto start = [&]<typename T, typename W, int N>(T, W, Width<N>, const Geometry& geometry) {
    launch(rms_norm_kernel<T, W, N>, geometry, context, args);
  };
  visit_rows(args.in, start, args.out, args.residual, args.sum);
  return launch_error();
}

CudaError run(const RmsNormBackwardArgs& args, CudaContext context) {
  visit_backward(
      args, [&]<typename T, typename W, int N>(T, W, Width<N>, Geometry geometry, int64_t teams) {
        auto* workspace = teams == 0 ? nullptr : static_cast<Acc<T>*>(context.workspace);
        launch(rms_norm_backward_kernel<T, W, N>, geometry, context, args, workspace);
        if (teams != 0) {
          launch(sum_columns_kernel<W>, ColumnTeam::geometry(args.in.cols, teams), context,
                 workspace, teams, args.in.cols, static_cast<W*>(args.grad_weight));
        }
      });
  return launch_error();
}

}  // namespace
}  // namespace gpu

CudaError run_cuda(const RmsNormArgs& args, CudaContext context) {
  return gpu::run(args, context);
}

CudaError run_cuda(const RmsNormBackwardArgs& args, CudaContext context) {
  return gpu::run(args, context);
}

std::int64_t cuda_workspace_bytes(const RmsNormBackwardArgs& args) {
  std::int64_t bytes = 0;
  gpu::visit_backward(args, [&]<typename T>(T, auto, auto, gpu::Geometry, std::int64_t teams) {
    bytes = teams * args.in.cols * static_cast<std::int64_t>(sizeof(Acc<T>));
  });
  return bytes;
}

}  // namespace dtensor_rules::kernels
