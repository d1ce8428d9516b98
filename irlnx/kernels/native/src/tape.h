// Where each time's values are kept, from the backward induction until its adjoint has read them.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "rows.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace irlnx {

// Uninitialised memory that only grows. Touching fresh pages can cost more than the arithmetic that
// fills them, so a large buffer asks for large pages.
template <class Real>
class Buffer {
 public:
  Real* data() const { return data_.get(); }
  size_t bytes() const { return capacity_ * sizeof(Real); }

  void reserve(size_t count) {
    if (count <= capacity_) return;
    constexpr size_t kLargePage = size_t{1} << 21;
    const size_t alignment = count * sizeof(Real) >= 2 * kLargePage ? kLargePage : kLanesBytes;
    const size_t bytes = (count * sizeof(Real) + alignment - 1) / alignment * alignment;
    data_.reset();
    capacity_ = 0;
    data_.reset(static_cast<Real*>(std::aligned_alloc(alignment, bytes)));
    if (!data_) throw std::bad_alloc();
    capacity_ = count;
#if defined(MADV_HUGEPAGE)
    if (alignment == kLargePage) madvise(data_.get(), bytes, MADV_HUGEPAGE);
#endif
  }

 private:
  struct Free {
    void operator()(Real* data) const { std::free(data); }
  };

  std::unique_ptr<Real, Free> data_;
  size_t capacity_ = 0;
};

// The values of all states at the times from 1 to `steps`. Times share memory where they can.
template <class Real>
class Tape {
 public:
  // The bytes beyond which only one time in every sqrt(steps) is kept, at the cost of a second
  // pass.
  static constexpr double kBudget = 1 << 28;

  // Makes room for `n_rows` rows of `length_at(time)` floats. Without `for_adjoint` only the latest
  // two times can be read.
  template <class LengthAt>
  void plan(size_t n_rows, int steps, bool for_adjoint, const LengthAt& length_at) {
    lengths_.resize(steps + 1);
    double bytes = 0;
    for (int time = 1; time <= steps; time++) {
      lengths_[time] = length_at(time);
      bytes += double(n_rows) * lengths_[time] * sizeof(Real);
    }
    for_adjoint_ = for_adjoint;
    spacing_ = bytes <= kBudget ? steps + 1 : int(std::ceil(std::sqrt(steps)));
    starts_.assign(spacing_ + steps / spacing_ + 2, 0);
    for (int time = 1; time <= steps; time++) {
      size_t& size = starts_[home(time) + 1];
      size = std::max(size, n_rows * lengths_[time]);
    }
    for (size_t i = 1; i < starts_.size(); i++) starts_[i] += starts_[i - 1];
    memory_.reserve(starts_.back());
  }

  size_t bytes() const { return memory_.bytes(); }

  // The distance between the times that are always kept. Those between them share memory.
  int spacing() const { return spacing_; }

  Rows<Real> at(int time) const { return {memory_.data() + starts_[home(time)], lengths_[time]}; }

 private:
  int home(int time) const {
    if (!for_adjoint_) return time % 2;
    return time % spacing_ == 0 ? spacing_ + time / spacing_ : time % spacing_;
  }

  Buffer<Real> memory_;
  std::vector<size_t> lengths_;
  std::vector<size_t> starts_;
  int spacing_ = 1;
  bool for_adjoint_ = false;
};

}  // namespace irlnx
