// The policy softmax(beta * Q), and the likelihood of choices under it. See `kernels/softmax.py`.

#pragma once

#include "step.h"

namespace irlnx {

// A finite number that stands for infinity: the largest float to the power 0.9.
template <class Real>
constexpr Real kHuge = sizeof(Real) == 4 ? 4.771506e34 : 2.6868536029587834e277;

// Returns the largest Q of the allowed actions, with no tangent.
template <class Number, class Real = typename Number::Real>
IRLNX_INLINE Lanes<Real> highest(const Block<Number>& block, const Number* q) {
  Lanes<Real> top(-std::numeric_limits<Real>::infinity());
  for (int a = 0; a < block.n_actions; a += kTile) {
    const auto barred = [&](int j) { return primal(q[a + j]) + block.barrier[a + j]; };
    top = at_least(top, at_least(at_least(barred(0), barred(1)), at_least(barred(2), barred(3))));
  }
  return top;
}

template <class Number>
struct Softmax {
  using Real = typename Number::Real;

  explicit Softmax(int n_actions) : n_actions(n_actions), gap(n_actions), policy(n_actions) {}

  // Computes the softmax of `q`, with the inverse temperature that is parameter number `at`.
  void compute(const Block<Number>& block, const Number* q, const Parameters<Number>& parameters,
               int at) {
    // Gaps have the floor of `Softmax.of`. Beta is kept above zero, so that an action that is not
    // allowed always gets the probability zero.
    constexpr Real kCubeRootOfLargest = sizeof(Real) == 4 ? 6.9814635e12 : 5.643803094122288e102;
    const Real positive = std::max(parameters.value(at), std::numeric_limits<Real>::min() * 1024);
    const Real farthest = positive < 1 ? kCubeRootOfLargest / positive : kCubeRootOfLargest;
    const Lanes<Real> floor(-std::min(farthest, std::numeric_limits<Real>::max() / 4));
    const auto sharpness =
        make_number<Number>(Lanes<Real>(positive), Lanes<Real>(parameters.tangent(at)));
    const Lanes<Real> best = highest(block, q);
    Number* const gaps = gap.data();
    Number* const odds = policy.data();
    Number sum(0);
    for (int a = 0; a < n_actions; a += kTile) {
      Number tile[kTile];
      IRLNX_UNROLLED for (int j = 0; j < kTile; j++) {
        const Number below = at_least(q[a + j] + Number(block.barrier[a + j] - best), floor);
        gaps[a + j] = below;
        tile[j] = sharpness * below;
      }
      exp_each(tile);
      IRLNX_UNROLLED for (int j = 0; j < kTile; j++) odds[a + j] = tile[j];
      sum += (tile[0] + tile[1]) + (tile[2] + tile[3]);
    }
    const Number scale = Number(1) / sum;
    for (int a = 0; a < n_actions; a++) odds[a] = odds[a] * scale;
    beta = sharpness;
    top = best;
    total = sum;
  }

  IRLNX_INLINE Number mean_gap() const {
    Number sum(0);
    for (int a = 0; a < n_actions; a++) sum += policy[a] * gap[a];
    return sum;
  }

  // Adds to `d_q`, given the adjoint `d_logit(a)` of each beta * gap. It returns beta's adjoint.
  template <class LogitAdjoint>
  IRLNX_INLINE Number logits_adjoint(const LogitAdjoint& d_logit, Number* d_q) const {
    const Number sharpness = beta;
    Number d_beta(0);
    for (int a = 0; a < n_actions; a++) {
      const Number d = d_logit(a);
      d_beta += d * gap[a];
      d_q[a] += sharpness * d;
    }
    return d_beta;
  }

  const int n_actions;
  Number beta;
  Lanes<Real> top;  // The largest Q.
  Number total;     // The sum over actions of exp(beta * gap).
  ByAction<Number>
      gap;  // Q - top. It is hugely negative, but finite, where an action is not allowed.
  ByAction<Number> policy;  // It is zero where an action is not allowed.
};

// The log-likelihood of counted choices, under a softmax that may be mixed with uniform lapses.
template <class Number>
class Choices {
 public:
  using Real = typename Number::Real;

  // Beta at time t is parameter t, and the chance of any lapse is parameter `lapse_at`.
  Choices(int n_actions, Parameters<Number>& parameters, bool has_lapse, int lapse_at)
      : softmax(n_actions),
        parameters_(parameters),
        has_lapse_(has_lapse),
        lapse_at_(lapse_at),
        explained_(n_actions) {}

  // Returns sum_a counts[a] * log pi(a). Unless `d_q` is null, it also takes that sum's adjoint.
  Number score(const Block<Number>& block, const Number* q, const Number* counts, int row,
               Number* d_q) {
    const int n_actions = block.n_actions;
    softmax.compute(block, q, parameters_, row);
    const Number log_total = log(softmax.total);
    Number sum(0);
    if (has_lapse_) {
      sum = score_with_lapses(block, counts, log_total, d_q != nullptr);
      counts = explained_.data();
    } else {
      for (int a = 0; a < n_actions; a++) {
        sum += counts[a] * (softmax.beta * softmax.gap[a] - log_total);
      }
    }
    if (d_q) {
      Number visits(0);
      for (int a = 0; a < n_actions; a++) visits += counts[a];
      const auto d_logit = [&](int a) { return counts[a] - visits * softmax.policy[a]; };
      parameters_.add_adjoint(row, softmax.logits_adjoint(d_logit, d_q));
    }
    return sum;
  }

  // Returns -inf where an action was chosen that is infinitely worse than the best, and else zero.
  // Only an aggregator's scores can be infinite. It must follow `score`.
  Lanes<Real> impossible(const Block<Number>& block, const Number* q, const Number* counts) const {
    const Lanes<Real> zero(0);
    if (parameters_.value(lapse_at_) != 0) return zero;
    const Lanes<Real> lowest(-std::numeric_limits<Real>::infinity());
    const Lanes<Real> far(std::sqrt(kHuge<Real>));
    Lanes<Real> found = zero;
    for (int a = 0; a < block.n_actions; a++) {
      const Lanes<Real> seen = select(primal(counts[a]) > zero, lowest, zero);
      found += select(softmax.top - primal(q[a]) > far, seen, zero);
    }
    return found;
  }

  Softmax<Number> softmax;

 private:
  // Returns the log-likelihood with lapses, and finds how many of each action's choices the softmax
  // explains. Those counts have the same gradient in the logits under the softmax alone.
  Number score_with_lapses(const Block<Number>& block, const Number* counts, Number log_total,
                           bool with_adjoint) {
    const Lanes<Real> smallest(std::pow(std::numeric_limits<Real>::min(), Real(0.4)));
    const Number lapse = parameters_[lapse_at_];
    const Number zero(0);
    const Number one(1);
    Number options(0);
    for (int a = 0; a < block.n_actions; a++) options += select(block.allows(a), one, zero);
    Number sum(0);
    Number d_lapse(0);
    for (int a = 0; a < block.n_actions; a++) {
      const Number chosen = softmax.policy[a];
      const Number change = select(block.allows(a), one / options, zero) - chosen;
      const Number mixed = chosen + lapse * change;
      const Mask<Real> is_real = primal(mixed) > smallest;  // Else its logarithm would be inexact.
      const Number chance = select(is_real, mixed, one);
      sum += counts[a] * select(is_real, log(chance), softmax.beta * softmax.gap[a] - log_total);
      explained_[a] = counts[a] * select(is_real, (one - lapse) * chosen / chance, one);
      d_lapse += counts[a] * select(is_real, change / chance, zero);
    }
    if (with_adjoint) parameters_.add_adjoint(lapse_at_, d_lapse);
    return sum;
  }

  Parameters<Number>& parameters_;
  bool has_lapse_;
  int lapse_at_;
  ByAction<Number> explained_;
};

}  // namespace irlnx
