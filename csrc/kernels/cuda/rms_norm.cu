#include "kernels/rms_norm.h"

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "kernels/cuda/column_sums.cuh"
#include "kernels/cuda/rows.cuh"
#include "kernels/row_scale.h"

namespace dtensor_rules::kernels {
namespace gpu {
namespace {

// A thread's `sums` of its share of a row, taken again in float64 if they need it. Threads decide
// each for itself, so no barrier depends on data. Without `grads`, the dot is zero.
template <typename T, typename W, int N>
__device__ __forceinline__ RmsNormSums<double> widen_sums(RmsNormSums<Acc<T>> sums,
                                                          const RmsNormInputs& in,
                                                          const RowShare<N>& share, const T* xs,
                                                          const T* grads,
                                                          const Cached<W, N>& weights) {
  if (!needs_float64(sums, in)) {
    return {sums.squares, sums.dot};
  }
  RmsNormSums<double> wide{};
  share.for_each_element([&](int64_t at) {
    const double x = load<1>(xs + at)[0];
    wide.squares += x * x;
    if (grads != nullptr) {
      wide.dot += x * load<1>(grads + at)[0] * weights.element(at)[0];
    }
  });
  return wide;
}

// With kAdds there is a residual.
template <typename T, typename W, bool kAdds, int N = kFullPack<T>>
__global__ void __launch_bounds__(kMaxTeamThreads, kAdds ? 1 : kTeamBlocks<T>)
    rms_norm_kernel(RmsNormArgs args, Ring ring) {
  const RmsNormInputs& in = args.in;
  auto* measured = static_cast<double*>(args.split.measured);
  const auto* given = static_cast<const double*>(args.split.given);
  for_each_line<RowTeam>(in.rows, [&](int64_t row, bool real) {
    RowShare<N> share(
        ring, real ? in.cols : 0,
        measured != nullptr ? head_of<T, N>(in.x, row) : head_of<T, N>(args.out, row));
    const auto xs = share.operand(row_of<T>(in.x, row));
    const auto residuals =
        share.operand(row_of<T>(args.residual, row), kAdds ? ReadBy::kAll : ReadBy::kNone);
    const auto weights = share.cached(static_cast<const W*>(in.weight), 1);
    T* sums = row_of<T>(args.sum, row);
    // What is normalized: x, or its rounded sum with the residual, which this `writes` out.
    const auto input = [&]<int K>(Width<K>, int64_t at, auto x, auto residual, bool writes) {
      if constexpr (kAdds) {
        const auto sum = pack_lanes<T, K>([&](int i) { return x[i] + residual[i]; });
        if (writes) {
          share.aligns(sums) ? store_packed(sums + at, sum) : store_unaligned(sums + at, sum);
        }
        x = unpack(sum);
      }
      return x;
    };

    double squares = 0;
    if (given != nullptr) {
      squares = given[row];
    } else {
      Acc<T> own = 0;
      const auto add = [&]<int K>(Width<K> width, int64_t at, const auto&... operands) {
        const auto x = input(width, at, operands..., true);
        own += sum_lanes<K>([&](int i) { return x[i] * x[i]; });
      };
      share.visit(add, xs, residuals);
      squares = widen_sums<T>({own, 0}, in, share, kAdds ? sums : xs.row, nullptr, weights).squares;
      squares = RowTeam::reduce(squares, Sum{});
    }
    if (measured != nullptr) {
      if (share.leads()) {
        measured[row] = squares;
      }
      return;
    }
    const Acc<T> scale = row_scale<Acc<T>>({squares, 0}, in).scale;
    T* out = row_of<T>(args.out, row);
    const auto write = [&]<int K>(Width<K> width, int64_t at, const auto& weight,
                                  const auto&... operands) {
      const auto x = input(width, at, operands..., given != nullptr);
      store<K>(out + at, [&](int i) { return x[i] * scale * weight[i]; });
    };
    share.revisit(write, weights, xs, residuals);
  });
}

__host__ __device__ ReadBy grad_sum_read_by(const RmsNormBackwardArgs& args) {
  const bool adds = args.grad_sum.data != nullptr && args.split.measured == nullptr;
  return adds ? ReadBy::kRevisit : ReadBy::kNone;
}

// With a workspace, each block writes its part of the weight's gradient to a row of it.
template <typename T, typename W, int N = kFullPack<T>>
__global__ void __launch_bounds__(kMaxTeamThreads, 1)
    rms_norm_backward_kernel(RmsNormBackwardArgs args, Ring ring, Acc<T>* workspace) {
  using A = Acc<T>;
  const RmsNormInputs& in = args.in;
  auto* measured = static_cast<RmsNormSums<double>*>(args.split.measured);
  const ColumnSums<T, N> grad_weight(args.grad_x, in.cols);
  if (workspace != nullptr) {
    grad_weight.start();
  }
  for_each_line<RowTeam>(in.rows, [&](int64_t row, bool real) {
    RowShare<N> share(
        ring, real ? in.cols : 0,
        measured != nullptr ? head_of<T, N>(in.x, row) : head_of<T, N>(args.grad_x, row));
    const auto xs = share.operand(row_of<T>(in.x, row));
    const auto grads = share.operand(row_of<T>(args.grad, row));
    const auto others = share.operand(row_of<T>(args.grad_sum, row), grad_sum_read_by(args));
    const auto weights = share.cached(static_cast<const W*>(in.weight), 1);
    RmsNormSums<double> sums{};
    if (const auto* given = static_cast<const RmsNormSums<double>*>(args.split.given)) {
      sums = given[row];
    } else {
      RmsNormSums<A> own{};
      const auto add = [&]<int K>(Width<K>, int64_t /*at*/, const auto& x, const auto& grad,
                                  const auto& weight, const auto& /*other*/) {
        own.squares += sum_lanes<K>([&](int i) { return x[i] * x[i]; });
        own.dot += sum_lanes<K>([&](int i) { return grad[i] * weight[i] * x[i]; });
      };
      share.visit(add, xs, grads, weights, others);
      sums = widen_sums<T>(own, in, share, xs.row, grads.row, weights);
      sums = {RowTeam::reduce(sums.squares, Sum{}), RowTeam::reduce(sums.dot, Sum{})};
    }
    if (measured != nullptr) {
      if (share.leads()) {
        measured[row] = sums;
      }
      return;
    }
    const RowScale<A> by = row_scale<A>(sums, in);
    T* grad_x = row_of<T>(args.grad_x, row);
    const auto write = [&]<int K>(Width<K>, int64_t at, const auto& x, const auto& grad,
                                  const auto& weight, const auto& other) {
      store<K>(grad_x + at, [&](int i) {
        return (((grad[i] * weight[i]) - (x[i] * by.scale * by.projection)) * by.scale) + other[i];
      });
      if (workspace != nullptr) {
        grad_weight.template add<K>(at, [&](int i) { return grad[i] * (x[i] * by.scale); });
      }
    };
    share.revisit(write, xs, grads, weights, others);
  });
  if (workspace != nullptr) {
    grad_weight.finish(workspace);
  }
}

CudaError run_norm(const RmsNormArgs& args, CudaContext context) {
  const RmsNormInputs& in = args.in;
  const bool adds = args.residual.data != nullptr;
  Dtypes::visit(in.dtype, in.weight_dtype, [&]<typename T, typename W>(T, W) {
    const RowNeeds needs{(adds ? 2 : 1) * sizeof(T), is_whole(args.split)};
    const RowPlan plan = plan_rows<kFullPack<T>>(in.rows, in.cols, needs);
    launch(adds ? rms_norm_kernel<T, W, true> : rms_norm_kernel<T, W, false>, plan.geometry,
           context, args, plan.ring);
  });
  return launch_error();
}

template <typename T>
std::size_t backward_element_bytes(const RmsNormBackwardArgs& args) {
  return (grad_sum_read_by(args) == ReadBy::kNone ? 2 : 3) * sizeof(T);
}

template <typename T, typename W>
void launch_without_weight_grad(const RmsNormBackwardArgs& args, CudaContext context) {
  const RowNeeds needs{backward_element_bytes<T>(args), is_whole(args.split)};
  const RowPlan plan = plan_rows<kFullPack<T>>(args.in.rows, args.in.cols, needs);
  launch(rms_norm_backward_kernel<T, W>, plan.geometry, context, args, plan.ring,
         static_cast<Acc<T>*>(nullptr));
}

// A backward with the weight's gradient. Where shared memory cannot hold a row and its sums, one
// launch measures the rows, and others finish them tile by tile, as if ranks had split them.
template <typename T>
struct WeightGradPlan {
  static constexpr int N = kFullPack<T>;

  explicit WeightGradPlan(const RmsNormBackwardArgs& args) : tile(args.in.cols) {
    const auto plan_tile = [&] {
      return plan_rows<N>(
          args.in.rows, tile,
          {backward_element_bytes<T>(args), true, ColumnSums<T, N>::team_bytes(tile)});
    };
    // Several blocks of such tiles fit a multiprocessor, and one of them fits any device.
    constexpr int64_t kTile = int64_t{512} * N;
    rows = plan_tile();
    if (!rows.holds_row) {
      tile = kTile;
      rows = plan_tile();
      measures = args.split.given == nullptr;
    }
    rows.geometry.blocks = summing_blocks<N>(args.in.rows, rows.geometry);
    statistics_bytes = measures ? args.in.rows * int64_t{sizeof(RmsNormSums<double>)} : 0;
  }

  // The rows' statistics come first, and then the sums of each block.
  [[nodiscard]] int64_t workspace_bytes() const {
    return statistics_bytes + (rows.geometry.blocks * tile * int64_t{sizeof(Acc<T>)});
  }

  int64_t tile;
  RowPlan rows;
  bool measures = false;
  int64_t statistics_bytes;
};

// Null stays null.
template <typename T, typename Void>
Void* from_column(Void* data, int64_t col) {
  using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
  return data == nullptr ? data : static_cast<Element*>(data) + col;
}

template <typename T, typename W>
void launch_with_weight_grad(RmsNormBackwardArgs args, CudaContext context) {
  const WeightGradPlan<T> plan(args);
  if (plan.measures) {
    args.split = {.measured = context.workspace, .given = nullptr};
    launch_without_weight_grad<T, W>(args, context);
    args.split = {.measured = nullptr, .given = context.workspace};
  }
  auto* sums = static_cast<Acc<T>*>(from_column<char>(context.workspace, plan.statistics_bytes));
  const int64_t blocks = plan.rows.geometry.blocks;
  for (int64_t col = 0; col < args.in.cols; col += plan.tile) {
    RmsNormBackwardArgs tile = args;
    tile.in.cols = std::min(plan.tile, args.in.cols - col);
    tile.in.weight = from_column<W>(args.in.weight, col);
    tile.grad_x.data = from_column<T>(args.grad_x.data, col);
    for (Input* input : {&tile.in.x, &tile.grad, &tile.grad_sum}) {
      input->data = from_column<T>(input->data, col);
    }
    launch(rms_norm_backward_kernel<T, W>, plan.rows.geometry, context, tile, plan.rows.ring, sums);
    launch(sum_columns_kernel<W>, plan_columns(tile.in.cols, blocks), context, sums, blocks,
           tile.in.cols, static_cast<W*>(args.grad_weight) + col);
  }
}

CudaError run_norm(const RmsNormBackwardArgs& args, CudaContext context) {
  Dtypes::visit(args.in.dtype, args.in.weight_dtype, [&]<typename T, typename W>(T, W) {
    if (args.grad_weight == nullptr) {
      launch_without_weight_grad<T, W>(args, context);
    } else {
      launch_with_weight_grad<T, W>(args, context);
    }
  });
  return launch_error();
}

}  // namespace
}  // namespace gpu

CudaError run_cuda(const RmsNormArgs& args, CudaContext context) {
  return gpu::run_norm(args, context);
}

CudaError run_cuda(const RmsNormBackwardArgs& args, CudaContext context) {
  return gpu::run_norm(args, context);
}

std::int64_t cuda_workspace_bytes(const RmsNormBackwardArgs& args) {
  std::int64_t bytes = 0;
  if (args.grad_weight != nullptr) {
    gpu::Dtypes::visit(args.in.dtype, [&]<typename T>(T) {
      bytes = gpu::WeightGradPlan<T>(args).workspace_bytes();
    });
  }
  return bytes;
}

}  // namespace dtensor_rules::kernels
