#include "kernels/cross_entropy.h"

#include <cstdint>
#include <cstring>

#include "kernels/cpu/exp.h"
#include "kernels/cpu/logits.h"
#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"
#include "kernels/token_loss.h"

namespace dtensor_rules::kernels {
namespace CPU_CAPABILITY {
namespace {

// Each form does all that those before it do, and takes longer.
enum class Form : std::uint8_t { kLoss, kLogProbs, kCapped };

// The scores and drops of a row of logits.
template <typename T, Form kForm>
class Scores {
 public:
  Scores(const T* logits, const LossOptions& options)
      : logits_(logits),
        inverse_cap_(static_cast<Acc<T>>(kForm == Form::kCapped ? 1 / options.softcap : 0)),
        gain_(gain_of<Acc<T>>(options)) {}

  [[nodiscard]] Vec<T> of(Vec<T> logit) const {
    return kForm == Form::kCapped ? tanh<T>(logit * inverse_cap_) : logit;
  }

  Vec<T> operator()(int64_t i, auto count) const { return of(load(logits_ + i, count)); }

  // No lower than where e^drop is zero, so that their product is zero for a masked class.
  [[nodiscard]] Vec<T> drop(Vec<T> score, Vec<T> peak) const {
    const Vec<T> drop = kForm == Form::kLoss ? score - peak : (score - peak) * gain_;
    // A rounded tanh may put a lower logit a little above the peak.
    return clamp_for_exp<T>(kForm == Form::kCapped ? min(Vec<T>{}, drop) : drop);
  }

 private:
  const T* logits_;
  Acc<T> inverse_cap_;
  Acc<T> gain_;
};

template <typename T>
struct Sums {
  Vec<T> total;
  Vec<T> spread;
  Vec<T> below;

  Sums operator+(Sums other) const {
    return {total + other.total, spread + other.spread, below + other.below};
  }
};

template <typename T, Form kForm>
void one_row(const LogitStatisticsArgs& args, int64_t index) {
  using A = Acc<T>;
  const Row<T> row{args.piece.cols};
  const T* x = row_of<T>(args.piece.logits, index);
  const Scores<T, kForm> scores(x, args.options);
  LogitStatistics<A> line{};
  if (!is_skipped(args.piece, args.options, index)) {
    const Vec<T> peak = scores.of(peak_of(row, x));
    const int64_t next = args.piece.logits.stride;
    const Sums<T> sums = row.fold(Sums<T>{}, kPlus, [&](int64_t i, auto count) {
      prefetch(x + i, next, count);
      const Vec<T> drop =
          fill_after<T>(scores.drop(scores(i, count), peak), count, ExpConstants<A>::kLowest);
      const Vec<T> share = exp_of_clamped<T>(drop);
      return kForm == Form::kLoss ? Sums<T>{share, {}, {}}
                                  : Sums<T>{share, drop * share, drop < 0 ? share : Vec<T>{}};
    });
    line.peak = peak[0];
    line.total = sum_lanes<T>(sums.total);
    line.spread = -sum_lanes<T>(sums.spread);
    line.below = sum_lanes<T>(sums.below);
    if (args.options.label_smoothing > 0) {
      const A weight = smoothing_weight<A>(args.options);
      line.gap = sum_of<T>(row, [&](int64_t i, auto count) {
        return fill_after<T>(quarter_gap(peak, scores(i, count)) * weight, count, 0);
      })[0];
    }
  }
  absorb_row<A>(args, index, line, [&](int64_t col) { return scores(col, 1)[0]; });
}

template <typename T, Form kForm>
void one_row(const CrossEntropyBackwardArgs& args, int64_t index) {
  using A = Acc<T>;
  const T* x = row_of<T>(args.piece.logits, index);
  T* grad_x = row_of<T>(args.grad_logits, index);
  if (is_skipped(args.piece, args.options, index)) {
    std::memset(static_cast<void*>(grad_x), 0, args.piece.cols * sizeof(T));
    return;
  }
  const Scores<T, kForm> scores(x, args.options);
  const TokenGradient<A> token = token_gradient<A>(args, index);
  const auto gradient = [&](int64_t i, auto count, A shift) {
    prefetch(x + i, kAhead, count);
    prefetch(grad_x + i, kAhead, count);
    const Vec<T> score = scores(i, count);
    // Logits that are computed again may round above the peak that forward found.
    const Vec<T> drop =
        min(splat<T>(ExpConstants<A>::kHighest), scores.drop(score, splat<T>(token.peak)));
    const Vec<T> share = exp_of_clamped<T>(drop);
    Vec<T> value = (share * token.scale) - shift;
    if constexpr (kForm != Form::kLoss) {
      value += (share * drop) * token.slope;
    }
    return kForm == Form::kCapped ? value * (1 - (score * score)) : value;
  };
  // The loop may overwrite the target's logit.
  const int64_t target = target_column(args.piece, index);
  const Vec<T> at_target = target < 0 ? Vec<T>{} : gradient(target, 1, token.shift + token.pull);
  Row<T>{args.piece.cols}.write(
      grad_x, [&](int64_t i, auto count) { return gradient(i, count, token.shift); });
  if (target >= 0) {
    store(grad_x + target, at_target, 1);
  }
}

template <typename T, Form kForm, typename Args>
void all_rows(const Args& args, Threads threads) {
  parallel_for_rows(threads, args.piece.rows, args.piece.cols,
                    [&](int64_t row) { one_row<T, kForm>(args, row); });
}

template <typename Args>
void run(const Args& args, Threads threads) {
  Dtypes::visit(args.piece.dtype, [&]<typename T>(T) {
    if (args.options.softcap > 0) {
      all_rows<T, Form::kCapped>(args, threads);
    } else if (args.options.log_probs) {
      all_rows<T, Form::kLogProbs>(args, threads);
    } else {
      all_rows<T, Form::kLoss>(args, threads);
    }
  });
}

void run(const TokenLossArgs& args, Threads threads) {
  // A scalar logarithm or exponential takes as long as this many elements of a row do.
  constexpr int64_t kCost = 64;
  parallel_for_rows(threads, args.rows, kCost * args.pieces, [&](int64_t row) {
    if (args.dtype == Dtype::kFloat64) {
      write_token_loss<double>(args, row);
    } else {
      write_token_loss<float>(args, row);
    }
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const LogitStatisticsArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const TokenLossArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const CrossEntropyBackwardArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

}  // namespace dtensor_rules::kernels
