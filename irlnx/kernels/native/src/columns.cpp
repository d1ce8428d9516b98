// A sparse linear system with many right-hand sides. See `ColumnsJob`.

#include <algorithm>
#include <functional>
#include <queue>
#include <stdexcept>
#include <vector>

#include "linear.h"
#include "team.h"

namespace irlnx {
namespace {

// How many right-hand sides are solved together. Their rows stay in the cache from one use to the
// next, and are long enough to fill vectors.
constexpr int kWidth = 16;

struct Entry {
  int column;
  double value;
};

using Row = std::vector<Entry>;

// The LU factors of I - M, with rows and columns in the order of elimination.
//
// There is no pivoting. M has no negative entry, so nothing is then subtracted off the diagonal,
// and even a tiny entry of a solution is accurate.
class Factors {
 public:
  Factors(const ColumnsJob& job, int64_t member)
      : size_(job.position.size), lower_(size_), upper_(size_), inverse_pivot_(size_) {
    const auto* position = job.batch.part<int32_t>(job.position, member);
    const auto* source = job.batch.part<int32_t>(job.source, member);
    const auto* target = job.batch.part<int32_t>(job.target, member);
    const auto* weights = job.batch.part<double>(job.weights, member);
    if (job.transposed) std::swap(source, target);
    std::vector<Row> rows(size_);
    for (size_t e = 0; e < job.source.size; e++) {
      rows.at(position[checked(source[e])]).push_back({position[checked(target[e])], -weights[e]});
    }
    std::vector<double> values(size_);
    std::vector<int> last_row(size_, -1);
    for (int i = 0; i < size_; i++) eliminate(i, rows[i], values, last_row);
  }

  // Solves in place for `kWidth` right-hand sides, which `x` holds as [S, kWidth].
  void solve(double* x) const {
    for (int i = 0; i < size_; i++) substitute(lower_[i], 1, i, x);
    for (int i = size_ - 1; i >= 0; i--) substitute(upper_[i], inverse_pivot_[i], i, x);
  }

 private:
  int checked(int state) const {
    if (state < 0 || state >= size_) throw std::invalid_argument("A state is out of range.");
    return state;
  }

  // Computes row i of both factors from that row of -M. `values` is scratch for a dense row, whose
  // entry in a column belongs to this row only if `last_row` has i there.
  void eliminate(int i, const Row& row, std::vector<double>& values, std::vector<int>& last_row) {
    std::priority_queue<int, std::vector<int>, std::greater<>> columns;
    const auto add = [&](int column, double value) {
      if (last_row[checked(column)] != i) {
        last_row[column] = i;
        values[column] = 0;
        columns.push(column);
      }
      values[column] += value;
    };
    add(i, 1);
    for (const Entry& entry : row) add(entry.column, entry.value);
    while (!columns.empty()) {
      const int column = columns.top();
      columns.pop();
      if (column < i) {
        const double multiple = values[column] * inverse_pivot_[column];
        lower_[i].push_back({column, multiple});
        for (const Entry& entry : upper_[column]) add(entry.column, -multiple * entry.value);
      } else if (column > i) {
        upper_[i].push_back({column, values[column]});
      }
    }
    inverse_pivot_[i] = 1 / values[i];
  }

  // Replaces row i of `x` by `scale` times what is left of it after the rows that `row` weighs.
  static void substitute(const Row& row, double scale, int i, double* x) {
    double rest[kWidth];
    std::copy_n(x + size_t(i) * kWidth, kWidth, rest);
    for (const Entry& entry : row) {
      const double* known = x + size_t(entry.column) * kWidth;
      for (int k = 0; k < kWidth; k++) rest[k] -= entry.value * known[k];
    }
    for (int k = 0; k < kWidth; k++) x[size_t(i) * kWidth + k] = scale * rest[k];
  }

  int size_;
  std::vector<Row> lower_;
  std::vector<Row> upper_;
  std::vector<double> inverse_pivot_;
};

void solve_member(const ColumnsJob& job, int64_t member, Team& team) {
  const Factors factors(job, member);
  const auto* position = job.batch.part<int32_t>(job.position, member);
  const auto* b = job.batch.part<double>(job.b, member);
  auto* x = job.batch.part<double>(job.x, member);
  const size_t states = job.position.size;
  const size_t columns = job.b.size / states;
  const size_t blocks = (columns + kWidth - 1) / kWidth;
  team.each(team.size(), [&](int share, int /*worker*/) {
    std::vector<double> block(states * kWidth);
    for (size_t j = share * blocks / team.size(); j < (share + 1) * blocks / team.size(); j++) {
      const size_t first = j * kWidth;
      const size_t width = std::min<size_t>(kWidth, columns - first);
      for (size_t s = 0; s < states; s++) {
        std::copy_n(b + s * columns + first, width, &block.at(size_t(position[s]) * kWidth));
      }
      factors.solve(block.data());
      for (size_t s = 0; s < states; s++) {
        std::copy_n(&block[size_t(position[s]) * kWidth], width, x + s * columns + first);
      }
    }
  });
}

}  // namespace

void run(const ColumnsJob& job) {
  constexpr size_t kWorthAThread = 1 << 17;  // In entries of the solution.
  if (!job.is_double) throw std::invalid_argument("This system is solved in float64 only.");
  if (job.b.size == 0) return;
  Team team(std::min<size_t>(1 + job.b.size / kWorthAThread, Team::kMostTasks));
  for (int64_t member = 0; member < job.batch.size(); member++) solve_member(job, member, team);
}

}  // namespace irlnx
