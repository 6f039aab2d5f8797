#include "kernels/cross_entropy.h"

#include <cstdint>

#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/logits.cuh"
#include "kernels/cuda/rows.cuh"
#include "kernels/token_loss.h"

namespace dtensor_rules::kernels {
namespace gpu {
namespace {

// From logits to their scores and drops.
template <typename A>
class Scoring {
 public:
  __device__ __forceinline__ explicit Scoring(const LossOptions& options)
      : inverse_cap_(options.softcap > 0 ? 1 / static_cast<A>(options.softcap) : 0),
        gain_(gain_of<A>(options)) {}

  [[nodiscard]] __device__ __forceinline__ bool caps() const { return inverse_cap_ > 0; }

  template <int N>
  [[nodiscard]] __device__ __forceinline__ Lanes<A, N> scores(Lanes<A, N> logits) const {
    if (caps()) {
      for_lanes<N>([&](int i) { logits[i] = std::tanh(logits[i] * inverse_cap_); });
    }
    return logits;
  }

  [[nodiscard]] __device__ __forceinline__ A drop(A score, A peak) const {
    return (score - peak) * gain_;
  }

 private:
  A inverse_cap_;
  A gain_;
};

// A drop as a factor of e^drop: finite, so that the product is zero for a masked class. A NaN still
// comes through the other factor.
template <typename A>
__device__ __forceinline__ A floored(A drop) {
  return Max{}(drop, A{-1024});
}

// This kernel only reads, which leaves it few instructions for each logit. So a loss has its own,
// without the statistics of log-probs.
template <typename T, bool kLogProbs, int N = kFullPack<T>>
__global__ void __launch_bounds__(kMaxTeamThreads, kTeamBlocks<T>)
    logits_kernel(LogitStatisticsArgs args, Ring ring) {
  using A = Acc<T>;
  const Scoring<A> scoring(args.options);
  const bool smooths = args.options.label_smoothing > 0;
  const A weight = smoothing_weight<A>(args.options);
  const LogitPiece& piece = args.piece;
  for_each_line<RowTeam>(piece.rows, [&](int64_t row, bool real) {
    const bool reads = real && !(kLogProbs && is_skipped(piece, args.options, row));
    RowShare<N> share(ring, reads ? piece.cols : 0, head_of<T, N>(piece.logits, row));
    const auto logits = share.operand(row_of<T>(piece.logits, row));
    // Of the logits that this thread has seen. The peak starts finite, so a run of -inf adds zeros.
    LogitStatistics<A> line{};
    line.peak = Statistics<T>{}.peak;
    int64_t seen = 0;
    const auto follow = [&](A peak) {
      const A drop = scoring.drop(line.peak, peak);
      const A fade = exp_term_for<T>(drop);
      if constexpr (kLogProbs) {
        line.spread = (line.spread - (floored(drop) * line.total)) * fade;
        line.below = drop < 0 ? line.total * fade : line.below;
      }
      line.total *= fade;
      line.gap += smooths ? quarter_gap(peak, line.peak) * (static_cast<A>(seen) * weight) : 0;
      line.peak = peak;
    };
    const auto add = [&]<int K>(Width<K>, int64_t /*at*/, const auto& values) {
      const auto scores = scoring.scores(values);
      A peak = line.peak;
      for_lanes<K>([&](int i) { peak = Max{}(peak, scores[i]); });
      follow(peak);
      A spread = 0;
      A below = 0;
      line.total += sum_lanes<K>([&](int i) {
        const A drop = scoring.drop(scores[i], peak);
        const A term = exp_term_for<T>(drop);
        spread -= floored(drop) * term;
        below = drop < 0 ? below + term : below;
        return term;
      });
      if constexpr (kLogProbs) {
        line.spread += spread;
        line.below += below;
      }
      if (smooths) {
        line.gap += sum_lanes<K>([&](int i) { return quarter_gap(peak, scores[i]) * weight; });
        seen += K;
      }
    };
    share.visit(add, logits);
    follow(RowTeam::reduce(line.peak, Max{}));
    line.total = RowTeam::reduce(line.total, Sum{});
    if constexpr (kLogProbs) {
      line.spread = RowTeam::reduce(line.spread, Sum{});
      line.below = RowTeam::reduce(line.below, Sum{});
    }
    if (smooths) {
      line.gap = RowTeam::reduce(line.gap, Sum{});
    }
    if (real && RowTeam::rank() == 0) {
      absorb_row<A>(args, row, line,
                    [&](int64_t col) { return scoring.scores(logits.element(col))[0]; });
    }
  });
}

// A thread reads each logit before it writes that one's gradient, so they may share memory.
template <typename T, int N = kFullPack<T>>
__global__ void __launch_bounds__(kMaxTeamThreads, kTeamBlocks<T>)
    logits_backward_kernel(CrossEntropyBackwardArgs args, Ring ring) {
  using A = Acc<T>;
  const Scoring<A> scoring(args.options);
  const LogitPiece& piece = args.piece;
  for_each_line<RowTeam>(piece.rows, [&](int64_t row, bool real) {
    RowShare<N> share(ring, real ? piece.cols : 0, head_of<T, N>(args.grad_logits, row));
    T* grad_x = row_of<T>(args.grad_logits, row);
    if (is_skipped(piece, args.options, row)) {
      share.visit([&]<int K>(Width<K>, int64_t at) {
        store<K>(grad_x + at, [](int /*lane*/) { return A{0}; });
      });
      return;
    }
    const TokenGradient<A> token = token_gradient<A>(args, row);
    const int64_t target = target_column(piece, row);
    const auto write = [&]<int K>(Width<K>, int64_t at, const auto& values) {
      const auto scores = scoring.scores(values);
      const int lane = target >= at && target < at + K ? static_cast<int>(target - at) : -1;
      store<K>(grad_x + at, [&](int i) {
        const A drop = scoring.drop(scores[i], token.peak);
        const A term = exp_for<T>(drop);
        const A value = (term * token.scale) + ((term * floored(drop)) * token.slope) -
                        token.shift - (i == lane ? token.pull : 0);
        return scoring.caps() ? value * (1 - (scores[i] * scores[i])) : value;
      });
    };
    share.visit(write, share.operand(row_of<T>(piece.logits, row)));
  });
}

template <typename A>
struct TokenLoss {
  TokenLossArgs args;

  __device__ __forceinline__ void operator()(Width<1> /*width*/, int64_t /*row*/,
                                             int64_t token) const {
    const TargetKind kind = write_token_loss<A>(args, token);
    assert_target_in_range(kind != TargetKind::kOutOfRange);
    assert_target_agreed(kind != TargetKind::kDisputed);
  }
};

template <typename T>
auto kernel_for(const LogitStatisticsArgs& args) {
  return args.options.log_probs ? logits_kernel<T, true> : logits_kernel<T, false>;
}

template <typename T>
auto kernel_for(const CrossEntropyBackwardArgs& /*args*/) {
  return &logits_backward_kernel<T>;
}

template <typename Args>
CudaError run(const Args& args, CudaContext context) {
  Dtypes::visit(args.piece.dtype, [&]<typename T>(T) {
    const RowPlan plan =
        plan_rows<kFullPack<T>>(args.piece.rows, args.piece.cols, {sizeof(T), false});
    launch(kernel_for<T>(args), plan.geometry, context, args, plan.ring);
  });
  return launch_error();
}

CudaError run(const TokenLossArgs& args, CudaContext context) {
  if (args.dtype == Dtype::kFloat64) {
    launch_packs<1>(TokenLoss<double>{args}, 1, args.rows, context);
  } else {
    launch_packs<1>(TokenLoss<float>{args}, 1, args.rows, context);
  }
  return launch_error();
}

}  // namespace
}  // namespace gpu

CudaError run_cuda(const LogitStatisticsArgs& args, CudaContext context) {
  return gpu::run(args, context);
}

CudaError run_cuda(const TokenLossArgs& args, CudaContext context) {
  return gpu::run(args, context);
}

CudaError run_cuda(const CrossEntropyBackwardArgs& args, CudaContext context) {
  return gpu::run(args, context);
}

}  // namespace dtensor_rules::kernels
