// Arithmetic on 64 bytes of floats at once, with one state in each lane.
//
// That is one AVX-512 register, two of AVX2, or four of NEON or SSE2. The width is the same for
// every instruction set, so the layout of a world and the order of every sum are too. The compiler
// picks the instructions, from the flags with which this file is built.

#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "These kernels rely on exact rounding and on infinities, so they cannot use fast math."
#endif

#define IRLNX_INLINE inline __attribute__((always_inline))

#define IRLNX_UNROLLED _Pragma("GCC unroll 16")

namespace irlnx {

// Calls `f(i)` for each i below N, where i is a constant expression.
template <int N, class F>
IRLNX_INLINE void for_each_below(const F& f) {
  if constexpr (N > 0) {
    for_each_below<N - 1>(f);
    f(std::integral_constant<int, N - 1>());
  }
}

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

constexpr int kLanesBytes = 64;
constexpr int kRegisters = kLanesBytes / kRegisterBytes;

// Runs a statement for each register `i` of `Lanes`. A loop would do the same, but GCC unrolls
// loops only after it has decided which values stay in registers, and the code is then half as
// fast.
#define IRLNX_IN_REGISTER(index, ...)   \
  if constexpr ((index) < kRegisters) { \
    constexpr int i = index;            \
    __VA_ARGS__;                        \
  }
#define IRLNX_EACH_REGISTER(...)      \
  do {                                \
    IRLNX_IN_REGISTER(0, __VA_ARGS__) \
    IRLNX_IN_REGISTER(1, __VA_ARGS__) \
    IRLNX_IN_REGISTER(2, __VA_ARGS__) \
    IRLNX_IN_REGISTER(3, __VA_ARGS__) \
  } while (false)

// The vector types of one register: as floats, and as their bits.
template <class Real>
struct Registers {
  using Integer = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  using Unsigned = std::make_unsigned_t<Integer>;
  // NOLINTBEGIN(modernize-use-using): GCC drops the attribute from an alias of a dependent type.
  typedef Real Floats __attribute__((vector_size(kRegisterBytes)));
  typedef Integer Flags __attribute__((vector_size(kRegisterBytes)));
  typedef Unsigned Bits __attribute__((vector_size(kRegisterBytes)));
  // NOLINTEND(modernize-use-using)
};

// The result of a comparison in each lane.
template <class Real>
struct alignas(kLanesBytes) Mask {
  typename Registers<Real>::Flags part[kRegisters];
};

template <class Scalar>
struct alignas(kLanesBytes) Lanes {
  using Real = Scalar;
  using Register = typename Registers<Real>::Floats;
  static constexpr int kCount = kLanesBytes / sizeof(Real);
  static constexpr int kPerRegister = kRegisterBytes / sizeof(Real);

  Register part[kRegisters];

  Lanes() = default;

  // Puts `x` in every lane.
  IRLNX_INLINE explicit Lanes(Real x) { IRLNX_EACH_REGISTER(part[i] = x - Register{}); }

  // A default copy would go through memory in narrow pieces, and stall the next wide load.
  IRLNX_INLINE Lanes(const Lanes& other) { *this = other; }
  IRLNX_INLINE Lanes& operator=(const Lanes& other) {
    IRLNX_EACH_REGISTER(part[i] = other.part[i]);
    return *this;
  }

  IRLNX_INLINE static Lanes load(const Real* from) {
    Lanes x;
    IRLNX_EACH_REGISTER(std::memcpy(&x.part[i], from + i * kPerRegister, kRegisterBytes));
    return x;
  }

  IRLNX_INLINE void store(Real* to) const {
    IRLNX_EACH_REGISTER(std::memcpy(to + i * kPerRegister, &part[i], kRegisterBytes));
  }

  // Adds up the lanes in double precision.
  double sum() const {
    Real each[kCount];
    store(each);
    double sums[4] = {};
    for (int lane = 0; lane < kCount; lane++) sums[lane % 4] += each[lane];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// Returns the larger of each lane of two registers, or NaN where `x` is NaN.
template <class Floats>
IRLNX_INLINE Floats larger(Floats x, Floats y) {
  [[maybe_unused]] constexpr bool kIsSingle = sizeof(x[0]) == 4;
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Given a constant, GCC would compare and then blend.
  if constexpr (kIsSingle) return _mm256_max_ps(y, x);
#endif
  return x < y ? y : x;
}

#define IRLNX_LANEWISE(Result, name, expression)                                                 \
  template <class Real>                                                                          \
  IRLNX_INLINE Result<Real> name(const Lanes<Real>& a, const Lanes<Real>& b) {                   \
    Result<Real> result;                                                                         \
    IRLNX_EACH_REGISTER(const auto x = a.part[i], y = b.part[i]; result.part[i] = (expression)); \
    return result;                                                                               \
  }

IRLNX_LANEWISE(Lanes, operator+, (x + y))
IRLNX_LANEWISE(Lanes, operator-, (x - y))
IRLNX_LANEWISE(Lanes, operator*, (x * y))
IRLNX_LANEWISE(Lanes, operator/, (x / y))
IRLNX_LANEWISE(Lanes, at_least, larger(x, y))  // The maximum. It is NaN if `a` is.
IRLNX_LANEWISE(Mask, operator>, (x > y))
IRLNX_LANEWISE(Mask, operator>=, (x >= y))
IRLNX_LANEWISE(Mask, operator==, (x == y))

#undef IRLNX_LANEWISE

// Takes `yes` in the lanes where `mask` is set, and `no` in the others.
template <class Real>
IRLNX_INLINE Lanes<Real> select(const Mask<Real>& mask, const Lanes<Real>& yes,
                                const Lanes<Real>& no) {
  Lanes<Real> result;
  IRLNX_EACH_REGISTER(result.part[i] = mask.part[i] < 0 ? yes.part[i] : no.part[i]);
  return result;
}

template <class Real>
IRLNX_INLINE Lanes<Real> abs(const Lanes<Real>& x) {
  return at_least(x, Lanes<Real>(0) - x);
}

template <class Real>
IRLNX_INLINE Lanes<Real> sqrt(const Lanes<Real>& x) {
  Real each[Lanes<Real>::kCount];
  x.store(each);
  for (Real& one : each) one = std::sqrt(one);
  return Lanes<Real>::load(each);
}

// The constants of `exp` and `log`, which both split a float into its exponent and its fraction.
template <class Real>
struct Binary {
  using Limits = std::numeric_limits<Real>;
  using Unsigned = typename Registers<Real>::Unsigned;
  static constexpr int kFractionBits = Limits::digits - 1;
  static constexpr Unsigned kBias = Limits::max_exponent - 1;
  // Adding this rounds a float to an integer, which is left in the lowest bits of the sum.
  static constexpr Real kRounder = Real(1.5) * Real(Unsigned{1} << kFractionBits);
  static constexpr double kLog2 = 0.6931471805599453;
};

// Returns the sum of 2 s^(n - First) / n for odd n from `First` to `Last`, given s^2.
template <int First, int Last, class Real, class Floats>
IRLNX_INLINE Floats atanh_series(Floats square) {
  if constexpr (First == Last) {
    return Real(2) / First - Floats{};
  } else {
    return Real(2) / First + square * atanh_series<First + 2, Last, Real>(square);
  }
}

template <class Real, class Floats>
IRLNX_INLINE Floats log_in_register(Floats x) {
  using B = Binary<Real>;
  using Bits = typename Registers<Real>::Bits;
  constexpr int kDegree = sizeof(Real) == 4 ? 9 : 21;
  // With x = 2^n m and m within a factor of sqrt 2 of 1, log m is 2 atanh((m - 1) / (m + 1)).
  const Bits exponent = (Bits)(x * Real(1.4142135623730951)) >> B::kFractionBits;
  const Floats m = x * (Floats)((2 * B::kBias - exponent) << B::kFractionBits);
  const Floats n = (Floats)((Bits)(B::kRounder - Floats{}) + exponent) - (B::kRounder + B::kBias);
  const Floats s = (m - 1) / (m + 1);
  return n * Real(B::kLog2) + s * atanh_series<1, kDegree, Real>(s * s);
}

// Returns (log 2)^n / n!, the coefficient of r^n in the series for 2^r.
constexpr double power_coefficient(int n) {
  return n == 0 ? 1 : power_coefficient(n - 1) * Binary<double>::kLog2 / n;
}

// Replaces each x <= 0 by e^x, as accurately as the rounding of x allows. It underflows to zero.
//
// One exponential is a long chain of dependent instructions, and a processor looks only a little
// way ahead. So each link is taken for all N numbers before the next.
template <class Real, int N>
IRLNX_INLINE void exp_each(Lanes<Real> (&x)[N]) {
  using B = Binary<Real>;
  using Floats = typename Registers<Real>::Floats;
  using Bits = typename Registers<Real>::Bits;
  constexpr int kDegree = sizeof(Real) == 4 ? 6 : 12;
  const Lanes<Real> lowest(-Real(B::kBias));  // Two to this power has the bits of zero.
  const Lanes<Real> rounder(B::kRounder + B::kBias);
  Lanes<Real> power[N];
  Lanes<Real> series[N];
  // With x / log 2 = n + r, where |r| <= 1/2, the result is 2^n 2^r.
  IRLNX_UNROLLED for (Lanes<Real>& each : x) each =
      at_least(each * Lanes<Real>(1 / B::kLog2), lowest);
  IRLNX_UNROLLED for (int j = 0; j < N; j++) {
    const Lanes<Real> rounded = x[j] + rounder;
    IRLNX_EACH_REGISTER(power[j].part[i] = (Floats)((Bits)rounded.part[i] << B::kFractionBits));
    x[j] = x[j] - (rounded - rounder);
    series[j] = Lanes<Real>(0);
  }
  for_each_below<kDegree + 1>([&](auto step) __attribute__((always_inline)) {
    constexpr Real kCoefficient = power_coefficient(kDegree - step);
    IRLNX_UNROLLED for (int j = 0; j < N; j++) {
      series[j] =
          step == 0 ? Lanes<Real>(kCoefficient) : series[j] * x[j] + Lanes<Real>(kCoefficient);
    }
  });
  IRLNX_UNROLLED for (int j = 0; j < N; j++) x[j] = power[j] * series[j];
}

// Returns log x to within a few units of rounding, for a positive normal x. NaN gives NaN.
template <class Real>
IRLNX_INLINE Lanes<Real> log(const Lanes<Real>& x) {
  Lanes<Real> result;
  IRLNX_EACH_REGISTER(result.part[i] = log_in_register<Real>(x.part[i]));
  return result;
}

}  // namespace irlnx
