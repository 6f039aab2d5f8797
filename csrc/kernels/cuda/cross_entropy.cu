#include "kernels/cross_entropy.h"

#include <cstdint>

#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/logits.cuh"
#include "kernels/cuda/teams.cuh"
#include "kernels/token_loss.h"

namespace dtensor_rules::kernels {
namespace gpu {
namespace {

// The elements from `at` to the next full pack.
template <typename T>
__device__ __forceinline__ int elements_to_pack(const T* at) {
  return static_cast<int>(-reinterpret_cast<std::uintptr_t>(at) % sizeof(Bytes16) / sizeof(T));
}

// Calls `f(Width<N>{}, col)` for this thread's part of a row: full packs from `head` on, and single
// elements on both sides. Vocabularies often have odd sizes, so rows start anywhere.
template <typename T, typename F>
__device__ __forceinline__ void for_each_pack(int64_t cols, int64_t head, const F& f) {
  constexpr int kPack = kFullPack<T>;
  head = head < cols ? head : cols;
  const int64_t packed = (cols - head) / kPack * kPack;
  const int64_t step = int64_t{RowTeam::size()} * kPack;
#pragma unroll 2
  for (int64_t i = int64_t{RowTeam::rank()} * kPack; i < packed; i += step) {
    f(Width<kPack>{}, head + i);
  }
#pragma unroll 1
  for (int64_t i = RowTeam::rank(); i < cols - packed; i += RowTeam::size()) {
    f(Width<1>{}, i < head ? i : i + packed);
  }
}

// From logits to their scores and drops.
template <typename A>
class Scoring {
 public:
  __device__ __forceinline__ explicit Scoring(const LossOptions& options)
      : inverse_cap_(static_cast<A>(options.softcap > 0 ? 1 / options.softcap : 0)),
        gain_(static_cast<A>(gain_of(options))) {}

  [[nodiscard]] __device__ __forceinline__ bool caps() const { return inverse_cap_ > 0; }

  template <int N>
  [[nodiscard]] __device__ __forceinline__ Lanes<A, N> scores(Lanes<A, N> logits) const {
    if (caps()) {
      for_lanes<N>([&](int i) { logits[i] = std::tanh(logits[i] * inverse_cap_); });
    }
    return logits;
  }

  // No lower than where e^drop is zero, so that their product is zero for a masked class.
  [[nodiscard]] __device__ __forceinline__ A drop(A score, A peak) const {
    constexpr A kFloor = -1024;
    const A drop = (score - peak) * gain_;
    return drop < kFloor ? kFloor : drop;
  }

 private:
  A inverse_cap_;
  A gain_;
};

template <typename T>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) logits_kernel(LogitStatisticsArgs args) {
  using A = Acc<T>;
  const bool smooths = args.options.label_smoothing > 0;
  const A weight = smoothing_weight<A>(args.options);
  const Scoring<A> scoring(args.options);
  const LogitPiece& piece = args.piece;
  for_each_line<RowTeam, 1>(piece.rows, piece.cols, 1, [&](int64_t row, auto share) {
    const T* x = row_of<T>(piece.logits, row);
    // Of the logits that this thread has seen. The peak starts finite, so a run of -inf adds zeros.
    LogitStatistics<A> line{};
    line.peak = Statistics<T>{}.peak;
    int64_t seen = 0;
    const auto follow = [&](A peak) {
      const A drop = scoring.drop(line.peak, peak);
      const A fade = exp_for<T>(drop);
      line.spread = (line.spread - (drop * line.total)) * fade;
      line.total *= fade;
      line.below = drop < 0 ? line.total : line.below;
      line.gap += smooths ? quarter_gap(peak, line.peak) * (static_cast<A>(seen) * weight) : 0;
      line.peak = peak;
    };
    const int64_t cols = is_skipped(piece, args.options, row) ? 0 : share.packs;
    for_each_pack<T>(cols, elements_to_pack(x), [&](auto width, int64_t col) {
      constexpr int kWidth = decltype(width)::value;
      const auto scores = scoring.scores(load<kWidth>(x + col));
      A peak = line.peak;
      for_lanes<kWidth>([&](int i) { peak = Max{}(peak, scores[i]); });
      follow(peak);
      A spread = 0;
      A below = 0;
      line.total += sum_lanes<kWidth>([&](int i) {
        const A drop = scoring.drop(scores[i], peak);
        const A term = exp_for<T>(drop);
        spread -= drop * term;
        below += drop < 0 ? term : 0;
        return term;
      });
      line.spread += spread;
      line.below += below;
      if (smooths) {
        line.gap += sum_lanes<kWidth>([&](int i) { return quarter_gap(peak, scores[i]) * weight; });
        seen += kWidth;
      }
    });
    follow(RowTeam::reduce(line.peak, Max{}));
    line.total = RowTeam::reduce(line.total, Sum{});
    if (args.options.log_probs) {
      line.spread = RowTeam::reduce(line.spread, Sum{});
      line.below = RowTeam::reduce(line.below, Sum{});
    }
    if (smooths) {
      line.gap = RowTeam::reduce(line.gap, Sum{});
    }
    if (share.leads()) {
      absorb_row<A>(args, row, line,
                    [&](int64_t col) { return scoring.scores(load<1>(x + col))[0]; });
    }
  });
}

template <typename T>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) logits_kernel(CrossEntropyBackwardArgs args) {
  using A = Acc<T>;
  const Scoring<A> scoring(args.options);
  const LogitPiece& piece = args.piece;
  for_each_line<RowTeam, 1>(piece.rows, piece.cols, 1, [&](int64_t row, auto share) {
    const T* x = row_of<T>(piece.logits, row);
    T* grad_x = row_of<T>(args.grad_logits, row);
    if (is_skipped(piece, args.options, row)) {
      for_each_pack<T>(share.packs, elements_to_pack(grad_x), [&](auto width, int64_t col) {
        store<decltype(width)::value>(grad_x + col, [](int /*lane*/) { return A{0}; });
      });
      return;
    }
    const TokenGradient<A> token = token_gradient<A>(args, row);
    const int64_t target = target_column(piece, row);
    const bool in_step = elements_to_pack(x) == elements_to_pack(grad_x);
    const int64_t head = in_step ? elements_to_pack(x) : piece.cols;
    for_each_pack<T>(share.packs, head, [&](auto width, int64_t col) {
      constexpr int kWidth = decltype(width)::value;
      const auto scores = scoring.scores(load<kWidth>(x + col));
      const int lane = target >= col && target < col + kWidth ? static_cast<int>(target - col) : -1;
      store<kWidth>(grad_x + col, [&](int i) {
        const A drop = scoring.drop(scores[i], token.peak);
        const A term = exp_for<T>(drop);
        const A value = (term * token.scale) + ((term * drop) * token.slope) - token.shift -
                        (i == lane ? token.pull : 0);
        return scoring.caps() ? value * (1 - (scores[i] * scores[i])) : value;
      });
    });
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

template <typename Args>
CudaError run(const Args& args, CudaContext context) {
  Dtypes::visit(args.piece.dtype, [&]<typename T>(T) {
    void (*const kernel)(Args) = logits_kernel<T>;
    launch(kernel, RowTeam::geometry(args.piece.rows, args.piece.cols / kFullPack<T>), context,
           args);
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
