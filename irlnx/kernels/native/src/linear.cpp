#include "linear.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "lanes.h"
#include "team.h"

namespace irlnx {
namespace {

using Vector = std::vector<double>;
using Wide = Lanes<double>;

double dot(const double* a, const double* b, int count) {
  int i = 0;
  double sum = 0;
  if (count >= Wide::kCount) {
    Wide sums(0);
    for (; i + Wide::kCount <= count; i += Wide::kCount) {
      sums = sums + Wide::load(a + i) * Wide::load(b + i);
    }
    sum = sums.sum();
  }
  for (; i < count; i++) sum += a[i] * b[i];
  return sum;
}

// Subtracts `factor` times `from` from `to`.
void subtract(double factor, const double* from, double* to, int count) {
  int i = 0;
  for (; i + Wide::kCount <= count; i += Wide::kCount) {
    (Wide::load(to + i) - Wide(factor) * Wide::load(from + i)).store(to + i);
  }
  for (; i < count; i++) to[i] -= factor * from[i];
}

// The LU factors of a `SparseJob`'s matrix, in skyline storage: row i of L and column i of U are
// kept from their first entry to the diagonal, and elimination fills in nothing outside that.
//
// There is no pivoting, which a policy's I - J never needs, since it is diagonally dominant. Under
// the Boltzmann backup a weight may be negative, and a pivot small. So each solution is refined
// once, and is NaN if that moves it much.
template <class Real>
class Skyline {
 public:
  using Job = SparseJob;

  // Returns a member's arrays. If two members have the same, they share the factors.
  static std::array<const void*, 6> key(const Job& job, int64_t member) {
    const auto at = [&](const Operand& x) { return job.batch.part<Real>(x, member); };
    const auto indices = [&](const Operand& x) { return job.batch.part<int32_t>(x, member); };
    return {indices(job.pair),   indices(job.target), indices(job.position),
            at(job.probability), at(job.weights),     at(job.drift)};
  }

  static double work(const Job& job) { return 20.0 * job.probability.size; }

  void factorise(const Job& job, int64_t member) {
    list_entries(job, member);
    store_entries();
    for (int i = 0; i < size_; i++) {
      for (int j = first_[i]; j < i; j++) {
        const int from = std::max(first_[i], first_[j]);
        *lower(i, j) = (*lower(i, j) - dot(lower(i, from), upper(from, j), j - from)) / pivot_[j];
        *upper(j, i) -= dot(lower(j, from), upper(from, i), j - from);
      }
      pivot_[i] -= dot(lower(i, first_[i]), upper(first_[i], i), i - first_[i]);
    }
    drift_ = *job.batch.part<Real>(job.drift, member) / double(size_);
    spread_.assign(size_, drift_);
    if (drift_ != 0) substitute(spread_);
  }

  void solve(const Real* b, Real* x) {
    solution_.resize(size_);
    for (int s = 0; s < size_; s++) solution_[position_[s]] = b[s];
    residual_ = solution_;
    substitute_with_drift(solution_);
    const double level = drift_ * total(solution_);
    for (int i = 0; i < size_; i++) residual_[i] -= solution_[i] + level;
    for (const Entry& entry : entries_)
      residual_[entry.row] += entry.value * solution_[entry.column];
    substitute_with_drift(residual_);
    const bool is_sound = largest(residual_) <= 1e-3 * largest(solution_);
    for (int s = 0; s < size_; s++) {
      x[s] = is_sound ? solution_[position_[s]] + residual_[position_[s]] : NAN;
    }
  }

 private:
  // An entry of J, or of its transpose. Entries in one place add up.
  struct Entry {
    int32_t row;
    int32_t column;
    double value;
  };

  static double total(const Vector& x) { return std::accumulate(x.begin(), x.end(), 0.0); }

  static double largest(const Vector& x) {
    double most = 0;
    for (const double each : x) most = std::max(most, std::abs(each));
    return most;
  }

  double* lower(int i, int j) { return lower_.data() + start_[i] + (j - first_[i]); }
  double* upper(int i, int j) { return upper_.data() + start_[j] + (i - first_[j]); }

  void list_entries(const Job& job, int64_t member) {
    const int32_t* pair = job.batch.part<int32_t>(job.pair, member);
    const int32_t* target = job.batch.part<int32_t>(job.target, member);
    const Real* probability = job.batch.part<Real>(job.probability, member);
    const Real* weights = job.batch.part<Real>(job.weights, member);
    position_ = job.batch.part<int32_t>(job.position, member);
    size_ = job.b.size;
    const auto is_outside = [&](int32_t s) { return s < 0 || s >= size_; };
    if (std::any_of(position_, position_ + size_, is_outside)) {
      throw std::out_of_range("The order of elimination is not one of the states.");
    }
    const int n_actions = job.weights.size / size_;
    entries_.clear();
    for (size_t i = 0; i < job.probability.size; i++) {
      if (probability[i] == 0) continue;
      if (size_t(pair[i]) >= job.weights.size || is_outside(target[i])) {
        throw std::out_of_range("A transition names a state that the world does not have.");
      }
      const int s = pair[i] / n_actions;
      const double weight = weights[size_t(pair[i] % n_actions) * size_ + s];
      if (weight == 0) continue;
      Entry entry{position_[s], position_[target[i]], weight * probability[i]};
      if (job.transposed) std::swap(entry.row, entry.column);
      entries_.push_back(entry);
    }
  }

  void store_entries() {
    first_.resize(size_);
    std::iota(first_.begin(), first_.end(), 0);
    for (const Entry& entry : entries_) {
      int& first = first_[std::max(entry.row, entry.column)];
      first = std::min({first, entry.row, entry.column});
    }
    start_.assign(1, 0);
    for (int i = 0; i < size_; i++) start_.push_back(start_.back() + (i - first_[i]));
    lower_.assign(start_.back(), 0);
    upper_.assign(start_.back(), 0);
    pivot_.assign(size_, 1);
    for (const auto& [i, j, value] : entries_) {
      if (i == j) {
        pivot_[i] -= value;
      } else {
        *(i > j ? lower(i, j) : upper(i, j)) -= value;
      }
    }
  }

  // Replaces `x` by (I - J)^-1 x.
  void substitute(Vector& x) {
    for (int i = 0; i < size_; i++) x[i] -= dot(lower(i, first_[i]), &x[first_[i]], i - first_[i]);
    for (int i = size_ - 1; i >= 0; i--) {
      x[i] /= pivot_[i];
      subtract(x[i], upper(first_[i], i), &x[first_[i]], i - first_[i]);
    }
  }

  // Solves with the whole matrix. The drift has rank one, so this is the Sherman-Morrison formula.
  void substitute_with_drift(Vector& x) {
    substitute(x);
    if (drift_ != 0) subtract(total(x) / (1 + total(spread_)), spread_.data(), x.data(), size_);
  }

  int size_ = 0;
  const int32_t* position_ = nullptr;
  std::vector<Entry> entries_;
  std::vector<int> first_;     // The first column of each row of L.
  std::vector<size_t> start_;  // Where that row is stored.
  Vector lower_;
  Vector upper_;
  Vector pivot_;
  double drift_ = 0;  // What the drift adds to every entry of the matrix.
  Vector spread_;     // (I - J)^-1 times a column of that.
  Vector solution_;
  Vector residual_;
};

// The LU factors of a `DenseJob`'s matrix, by Gaussian elimination with partial pivoting.
template <class Real>
class Dense {
 public:
  using Job = DenseJob;

  static const void* key(const Job& job, int64_t member) {
    return job.batch.part<Real>(job.matrix, member);
  }

  static double work(const Job& job) { return job.matrix.size; }

  void factorise(const Job& job, int64_t member) {
    const Real* matrix = job.batch.part<Real>(job.matrix, member);
    size_ = job.b.size;
    factors_.resize(job.matrix.size);
    for (int i = 0; i < size_; i++) {
      for (int j = 0; j < size_; j++) {
        row(i)[j] = job.transposed ? matrix[size_t(j) * size_ + i] : matrix[size_t(i) * size_ + j];
      }
    }
    source_.resize(size_);
    std::iota(source_.begin(), source_.end(), 0);
    for (int k = 0; k < size_; k++) {
      int best = k;
      for (int i = k + 1; i < size_; i++) {
        if (std::abs(row(i)[k]) > std::abs(row(best)[k])) best = i;
      }
      if (best != k) std::swap_ranges(row(k), row(k) + size_, row(best));
      std::swap(source_[k], source_[best]);
      for (int i = k + 1; i < size_; i++) {
        if (row(i)[k] == 0) continue;
        row(i)[k] /= row(k)[k];
        subtract(row(i)[k], row(k) + k + 1, row(i) + k + 1, size_ - k - 1);
      }
    }
  }

  void solve(const Real* b, Real* x) {
    solution_.resize(size_);
    double* y = solution_.data();
    for (int i = 0; i < size_; i++) y[i] = b[source_[i]] - dot(row(i), y, i);
    for (int i = size_ - 1; i >= 0; i--) {
      y[i] = (y[i] - dot(row(i) + i + 1, y + i + 1, size_ - i - 1)) / row(i)[i];
    }
    std::copy_n(y, size_, x);
  }

 private:
  double* row(int i) { return &factors_[size_t(i) * size_]; }

  int size_ = 0;
  Vector factors_;
  std::vector<int> source_;  // The row of the matrix that each row of the factors came from.
  Vector solution_;
};

// Solves every member's system, and factorises once for all that share a matrix.
template <template <class> class Factors, class Real>
void solve_each(const typename Factors<Real>::Job& job) {
  constexpr double kWorthAThread = 5e5;  // In multiplications.
  const int64_t members = job.batch.size();
  if (members == 0 || job.b.size == 0) return;
  const double worth = 1 + members * Factors<Real>::work(job) / kWorthAThread;
  std::vector<std::pair<decltype(Factors<Real>::key(job, 0)), int64_t>> by_matrix;
  by_matrix.reserve(members);
  for (int64_t member = 0; member < members; member++) {
    by_matrix.emplace_back(Factors<Real>::key(job, member), member);
  }
  std::sort(by_matrix.begin(), by_matrix.end());
  Team team(std::min<double>({worth, double(members), Team::kMostTasks}));
  team.each(team.size(), [&](int share, int /*worker*/) {
    Factors<Real> factors;
    const int64_t first = share * members / team.size();
    for (int64_t i = first; i < (share + 1) * members / team.size(); i++) {
      const auto& [key, member] = by_matrix[i];
      if (i == first || key != by_matrix[i - 1].first) factors.factorise(job, member);
      factors.solve(job.batch.template part<Real>(job.b, member),
                    job.batch.template part<Real>(job.x, member));
    }
  });
}

}  // namespace

void run(const SparseJob& job) {
  job.is_double ? solve_each<Skyline, double>(job) : solve_each<Skyline, float>(job);
}

void run(const DenseJob& job) {
  job.is_double ? solve_each<Dense, double>(job) : solve_each<Dense, float>(job);
}

}  // namespace irlnx
