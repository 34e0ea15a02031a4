"""C's types for each dtype, and the helper functions that kernels call.

The helpers have no branches, so that loops which call them still vectorize.
"""

from __future__ import annotations

import re

from phisdk.codegen.render.c_syntax import CSyntax
from phisdk.core.dtype import DataType

TYPES = {
    DataType.bool: "u8", DataType.uint8: "u8", DataType.int8: "i8", DataType.int16: "i16",
    DataType.int32: "i32", DataType.int64: "i64", DataType.float16: "u16",
    DataType.bfloat16: "u16", DataType.float32: "float", DataType.float64: "double",
}  # fmt: skip
"""A narrow float is carried as its bits."""

_TYPEDEFS = """\
typedef unsigned char u8; typedef signed char i8; typedef unsigned short u16; typedef short i16;
typedef unsigned u32; typedef int i32; typedef unsigned {int64} u64; typedef {int64} i64;"""

# Each function comes after those that it calls. `$` stands for the float32 suffix, and `@` for
# the language's multiply-add. Adding 1.5 * 2**23 leaves a rounded integer in a float's low bits;
# the exponentials add 64 more or 2 less, so that their exponent is in range until the last product.
_SOURCE = """
float phi_fma(float a, float b, float c) { return @; }

float phi_float(u32 bits) { union { u32 u; float f; } v; v.u = bits; return v.f; }

u32 phi_float_bits(float x) { union { u32 u; float f; } v; v.f = x; return v.u; }

double phi_double(u64 bits) { union { u64 u; double f; } v; v.u = bits; return v.f; }

u64 phi_double_bits(double x) { union { u64 u; double f; } v; v.f = x; return v.u; }

float phi_from_bfloat16(u16 x) { return phi_float((u32)x << 16); }

u16 phi_to_bfloat16(float x) {
  u32 bits = phi_float_bits(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float phi_from_float16(u16 x) {
  u32 size = x & 0x7fff;
  u32 normal = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
  u32 tiny = phi_float_bits((float)(i32)size * 5.9604644775390625e-8f);
  return phi_float((size < 0x400 ? tiny : normal) | (u32)(x & 0x8000) << 16);
}

u16 phi_to_float16(float x) {
  u32 bits = phi_float_bits(x), size = bits & 0x7fffffff;
  u32 normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  u32 tiny = phi_float_bits(phi_float(size) + 0.5f) - 0x3f000000;
  u32 huge = size > 0x7f800000 ? 0x7e00 : 0x7c00;
  return (size < 0x38800000 ? tiny : size < 0x47800000 ? normal : huge) | (bits >> 16 & 0x8000);
}

i64 phi_power(i64 x, i64 y) {
  u64 base = x, result = y >= 0 || x == 1 || x == -1;
  for (u64 rest = y < 0 ? y & 1 : y; rest; rest >>= 1, base *= base)
    if (rest & 1) result *= base;
  return result;
}

float phi_pow(float x, float y) { return y == 2 ? x * x : y == 3 ? x * x * x : pow$(x, y); }

float phi_scaled(float x, float shifted, int is_small) {
  float near = phi_float(phi_float_bits(x) + (phi_float_bits(shifted) << 23));
  return near * (is_small ? 5.421010862427522e-20f : 4.0f);
}

float phi_exp(float x) {
  float shift = x < 0 ? 12582976.0f : 12582910.0f;
  float shifted = phi_fma(x, 1.442695f, shift), n = shifted - shift;
  float r = phi_fma(n, 2.1219444e-4f, phi_fma(n, -0.693359375f, x));
  float p = phi_fma(r, phi_fma(r, 0.0013927426f, 0.008363776f), 0.041666545f);
  p = phi_fma(r, phi_fma(r, phi_fma(r, phi_fma(r, p, 0.16666573f), 0.5f), 1.0f), 1.0f);
  p = phi_scaled(p, shifted, x < 0);
  return x < -104.0f ? 0.0f : x < 89.0f ? p : x * 3e38f;
}

float phi_exp2(float x) {
  float shift = x < 0 ? 12582976.0f : 12582910.0f;
  float shifted = x + shift, r = x - (shifted - shift);
  float p = phi_fma(r, phi_fma(r, 1.5370715e-4f, 0.0013399858f), 0.009618374f);
  p = phi_fma(r, phi_fma(r, phi_fma(r, p, 0.05550329f), 0.24022648f), 0.6931472f);
  p = phi_scaled(phi_fma(r, p, 1.0f), shifted, x < 0);
  return x < -151.0f ? 0.0f : x < 128.0f ? p : x * 3e38f;
}

float phi_log(float x) {
  i32 bits = phi_float_bits(x < 1.17549435e-38f ? x * 8388608.0f : x) & 0x7fffffff;
  i32 n = (bits - 0x3f3504f3) >> 23;
  float f = phi_float(bits - ((u32)n << 23)) - 1.0f, s = f / (2.0f + f), z = s * s;
  float p = z * phi_fma(z, phi_fma(z, phi_fma(z, 0.23f, 0.2857143f), 0.4f), 0.6666667f);
  float e = (float)(x < 1.17549435e-38f ? n - 23 : n);
  float y = phi_fma(e, 0.693359375f, f - phi_fma(s, f - p, e * 2.1219444e-4f));
  float edge = x == 0 ? phi_float(0xff800000) : x < 0 ? phi_float(0x7fc00000) : x;
  return (x > 0) & (bits < 0x7f800000) ? y : edge;
}

float phi_signed(float size, float like) {
  return phi_float(phi_float_bits(size) | (phi_float_bits(like) & 0x80000000));
}

float phi_tanh(float x) {
  float size = phi_float(phi_float_bits(x) & 0x7fffffff), s = x * x;
  float p = phi_fma(s, phi_fma(s, -0.0062691197f, 0.02111096f), -0.05387395f);
  float near = phi_fma(size * s, phi_fma(s, phi_fma(s, p, 0.13332915f), -0.3333333f), size);
  float far = 1.0f - 2.0f / (phi_exp(size > 10.0f ? 20.0f : 2.0f * size) + 1.0f);
  return phi_signed(size < 0.6f ? near : far, x);
}

float phi_erf(float x) {
  float size = phi_float(phi_float_bits(x) & 0x7fffffff), s = x * x;
  float p = phi_fma(s, phi_fma(s, 7.875875e-5f, -0.00080168643f), 0.0051890872f);
  p = phi_fma(s, phi_fma(s, phi_fma(s, p, -0.026854211f), 0.11283594f), -0.37612626f);
  float near = size * phi_fma(s, p, 1.1283791f), t = size > 4.0f ? 3.0f : size - 1.0f;
  float q = phi_fma(t, phi_fma(t, -1.3272362e-5f, 0.00022403049f), -0.0018094488f);
  q = phi_fma(t, phi_fma(t, phi_fma(t, q, 0.009732538f), -0.041311335f), -0.84320414f);
  q = phi_fma(t, phi_fma(t, q, -2.6389534f), -1.8496058f);
  return phi_signed(size < 1.0f ? near : 1.0f - phi_exp(q), x);
}
"""
_CALL = re.compile(r"\bphi_\w+(?=\()")
_HELPERS = {_CALL.findall(text)[0]: text for text in _SOURCE.strip().split("\n\n")}


def prelude(syntax: CSyntax, body: str) -> list[str]:
    """The type names, and the helpers that `body` needs."""
    wanted, texts = set(_CALL.findall(body)), []
    for name, text in reversed(_HELPERS.items()):
        if name in wanted:
            wanted.update(_CALL.findall(text))
            text = text.replace("$", syntax.float_suffix).replace("@", syntax.multiply_add)
            texts.append(f"{syntax.function} {text}")
    return [syntax.preamble, _TYPEDEFS.format(int64=syntax.int64), *reversed(texts)]
