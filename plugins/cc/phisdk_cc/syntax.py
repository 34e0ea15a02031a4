"""C as GCC and Clang take it."""

from phisdk.plugin import CSyntax

TINY = "// Not worth optimizing."

_UNARY = """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor
    lgamma log log10 log1p log2 logb rint round sin sinh sqrt tan tanh tgamma trunc"""
_BINARY = "atan2 copysign fmod hypot nextafter pow remainder"
_ARITY = dict.fromkeys(_UNARY.split(), 1) | dict.fromkeys(_BINARY.split(), 2) | {"fma": 3}
# Reading math.h would take a fifth of a small kernel's time to compile.
_MATH = " ".join(
    f"{kind} {name}{suffix}({', '.join([kind] * count)});"
    for name, count in _ARITY.items()
    for kind, suffix in (("double", ""), ("float", "f"))
)

SYNTAX = CSyntax(
    preamble=f"""\
{_MATH}
#ifdef __clang__
#define SIMD _Pragma("clang loop vectorize(assume_safety)")
#define CONTRACT _Pragma("STDC FP_CONTRACT ON")
#else
#define SIMD _Pragma("GCC ivdep")
#define CONTRACT _Pragma("GCC optimize(\\"fp-contract=fast\\")")
#endif
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define MULTIPLY_ADD(a, b, c) __builtin_fmaf(a, b, c)
#else
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a == b)){{__VA_ARGS__}})
#endif""",
    kernel="""\
static inline void work(const Arguments a, const long long item, {buffers}) {{
{body}
}}
void phi_kernel(long long item, void *const *pointers, const void *arguments) {{
  work(*(const Arguments *)arguments, item, {pointers});
}}""",
    function="static inline __attribute__((always_inline))",
    simd="SIMD",
    shuffle="SHUFFLE({first}, {second}, {lanes})",
    prefetch="__builtin_prefetch({address})",
    multiply_add="MULTIPLY_ADD(a, b, c)",
    contract="CONTRACT",
    tiny=TINY,
    barrier='__asm__ volatile("" ::: "memory");',
    compare_and_swap="__sync_val_compare_and_swap({address}, {expected}, {desired})",
    print_function="__builtin_printf",
)
