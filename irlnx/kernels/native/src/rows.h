// Moving numbers between memory, which has a row for each state, and `Lanes`, which have a column.
//
// Fetching one float for each lane is the slowest part of a backup. So where a row has several
// columns, 16 bytes of each row are fetched at once, and then transposed in the registers.

#pragma once

#include <cstddef>
#include <utility>

#include "lanes.h"

namespace irlnx {

constexpr int kGroupBytes = 16;

// How many columns are fetched from a row at once.
template <class Real>
constexpr int kGroup = kGroupBytes / sizeof(Real);

// Returns the length in memory of a row with this many columns: 1, or a whole number of groups.
template <class Real>
constexpr int row_length(int columns) {
  return columns == 1 ? 1 : (columns + kGroup<Real> - 1) / kGroup<Real> * kGroup<Real>;
}

// Fills a register with a group of columns from each of `rows[0]`, `rows[kGroup]`, and so on.
template <class Real>
IRLNX_INLINE auto load_groups(const Real* const* rows, int column) {
  using Register = typename Lanes<Real>::Register;
#if defined(__AVX2__)
  const auto group = [&](int i) {
    return _mm_loadu_ps(reinterpret_cast<const float*>(rows[i * kGroup<Real>] + column));
  };
  const __m256 low = _mm256_set_m128(group(1), group(0));
#if defined(__AVX512F__)
  const __m256 high = _mm256_set_m128(group(3), group(2));
  return (Register)_mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
#else
  return (Register)low;
#endif
#else
  Register group;
  std::memcpy(&group, rows[0] + column, kGroupBytes);
  return group;
#endif
}

// Interleaves the first (`Half` = 0) or second halves of each group of `a` and of `b`.
template <class Real, int Half, class Register, int... Lane>
IRLNX_INLINE Register interleave(Register a, Register b, std::integer_sequence<int, Lane...>) {
  constexpr int G = kGroup<Real>;
#define IRLNX_SOURCES (Lane / G * G + Half * G / 2 + Lane % G / 2 + Lane % 2 * int{sizeof...(Lane)})
#if defined(__clang__)
  return __builtin_shufflevector(a, b, IRLNX_SOURCES...);
#else
  return __builtin_shuffle(a, b, typename Registers<Real>::Flags{IRLNX_SOURCES...});
#endif
#undef IRLNX_SOURCES
}

// Transposes, in place, each square that is made of the same group of all the registers.
template <class Real, class Register, int G>
IRLNX_INLINE void transpose(Register (&square)[G]) {
  constexpr auto lanes = std::make_integer_sequence<int, Lanes<Real>::kPerRegister>();
  for (int round = 1; round < G; round *= 2) {
    Register mixed[G];
    for (int i = 0; i < G / 2; i++) {
      mixed[2 * i] = interleave<Real, 0>(square[i], square[i + G / 2], lanes);
      mixed[2 * i + 1] = interleave<Real, 1>(square[i], square[i + G / 2], lanes);
    }
    for (int i = 0; i < G; i++) square[i] = mixed[i];
  }
}

template <class Real, class Index, int... Lane>
IRLNX_INLINE auto load_register(const Real* from, const Index* index,
                                std::integer_sequence<int, Lane...>) {
  return typename Lanes<Real>::Register{from[index[Lane]]...};
}

// Returns `from[index[lane]]` in each lane.
template <class Real, class Index>
IRLNX_INLINE Lanes<Real> load_each(const Real* from, const Index* index) {
  constexpr int kPerRegister = Lanes<Real>::kPerRegister;
  constexpr auto lanes = std::make_integer_sequence<int, kPerRegister>();
  Lanes<Real> x;
  IRLNX_EACH_REGISTER(x.part[i] = load_register(from, index + i * kPerRegister, lanes));
  return x;
}

// A table in memory, with a row for each state. It does not own its data.
template <class Real>
struct Rows {
  using Register = typename Lanes<Real>::Register;
  static constexpr int G = kGroup<Real>;
  static constexpr int kPerRegister = Lanes<Real>::kPerRegister;

  Real* data;
  size_t length;  // Of each row. It comes from `row_length`.

  // Sets each lane of `columns[c]` to column c of row `index[lane]`, or adds it if `Add`.
  template <bool Add>
  IRLNX_INLINE void gather(const uint32_t* index, int count, Lanes<Real>* columns) const {
    if (length == 1) {
      columns[0] = Add ? columns[0] + load_each(data, index) : load_each(data, index);
      return;
    }
    for (int r = 0; r < kRegisters; r++, index += kPerRegister) {
      const Real* rows[kPerRegister];
      for (int lane = 0; lane < kPerRegister; lane++) rows[lane] = data + index[lane] * length;
      for (int column = 0; column < count; column += G) {
        Register square[G];
        for (int i = 0; i < G; i++) square[i] = load_groups(rows + i, column);
        transpose<Real>(square);
        for (int i = 0; i < G; i++) {
          Register& to = columns[column + i].part[r];
          to = Add ? to + square[i] : square[i];
        }
      }
    }
  }

  // Writes each lane of `columns[c]` to column c of row `first + lane`.
  IRLNX_INLINE void store(size_t first, int count, const Lanes<Real>* columns) const {
    if (length == 1) return columns[0].store(data + first);
    scatter<false>([&](int lane) { return first + lane; }, count, columns);
  }

  // Adds each lane of `columns[c]` to column c of row `index[lane]`.
  IRLNX_INLINE void add(const uint32_t* index, int count, const Lanes<Real>* columns) const {
    if (length > 1) return scatter<true>([&](int lane) { return index[lane]; }, count, columns);
    const auto* each = reinterpret_cast<const Real*>(columns);
#pragma GCC unroll 16
    for (int lane = 0; lane < Lanes<Real>::kCount; lane++) data[index[lane]] += each[lane];
  }

  // Sets the rows from `first` up to `end` to zero.
  void clear(size_t first, size_t end) const {
    std::memset(data + first * length, 0, (end - first) * length * sizeof(Real));
  }

 private:
  template <bool Add, class RowOf>
  IRLNX_INLINE void scatter(const RowOf& row_of, int count, const Lanes<Real>* columns) const {
    typedef Real Group __attribute__((vector_size(kGroupBytes)));  // NOLINT(modernize-use-using)
    for (int r = 0; r < kRegisters; r++) {
      Real* rows[kPerRegister];
      for (int lane = 0; lane < kPerRegister; lane++) {
        rows[lane] = data + row_of(r * kPerRegister + lane) * length;
      }
      for (int column = 0; column < count; column += G) {
        Register square[G];
        for (int i = 0; i < G; i++) square[i] = columns[column + i].part[r];
        transpose<Real>(square);
        for (int lane = 0; lane < kPerRegister; lane++) {
          const Group group = reinterpret_cast<const Group*>(&square[lane % G])[lane / G];
          Group& to = *reinterpret_cast<Group*>(rows[lane] + column);
          to = Add ? to + group : group;
        }
      }
    }
  }
};

}  // namespace irlnx
