"""The scalar primitives under their Theano and NumPy names."""

from symgraph.ops import scalar as ops

__all__ = [
    "abs",
    "abs_",
    "and_",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "ceil",
    "cos",
    "cosh",
    "digamma",
    "divide",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "floor_div",
    "floor_divide",
    "gammaln",
    "int_div",
    "invert",
    "isinf",
    "isnan",
    "left_shift",
    "log",
    "log1mexp",
    "log1p",
    "log2",
    "log10",
    "maximum",
    "minimum",
    "mod",
    "neg",
    "negative",
    "or_",
    "pow",
    "power",
    "psi",
    "right_shift",
    "sgn",
    "sign",
    "sin",
    "sinh",
    "sqr",
    "sqrt",
    "square",
    "sub",
    "subtract",
    "switch",
    "tan",
    "tanh",
    "true_div",
    "true_divide",
    "trunc",
    "where",
    "xor",
]  # fmt: skip

sub = subtract = ops.Sub
true_div = true_divide = divide = ops.Div
int_div = floor_div = floor_divide = ops.FloorDiv
pow = power = ops.Pow
switch = where = ops.Switch
neg = negative = ops.Neg
abs = abs_ = ops.Abs
sgn = sign = ops.Sign
sqr = square = ops.Sqr
and_ = bitwise_and = ops.And
or_ = bitwise_or = ops.Or
xor = bitwise_xor = ops.Xor
invert = bitwise_not = ops.Invert
mod, maximum, minimum, left_shift, right_shift = (
    ops.Mod,
    ops.Maximum,
    ops.Minimum,
    ops.LeftShift,
    ops.RightShift,
)
sqrt, floor, ceil, trunc, isnan, isinf = ops.Sqrt, ops.Floor, ops.Ceil, ops.Trunc, ops.IsNan, ops.IsInf
exp, exp2, expm1 = ops.Exp, ops.Exp2, ops.Expm1
log, log2, log10, log1p, log1mexp = ops.Log, ops.Log2, ops.Log10, ops.Log1p, ops.Log1mexp
sin, cos, tan, sinh, cosh, tanh = ops.Sin, ops.Cos, ops.Tan, ops.Sinh, ops.Cosh, ops.Tanh
arcsin, arccos, arctan, arctan2 = ops.Arcsin, ops.Arccos, ops.Arctan, ops.Arctan2
arcsinh, arccosh, arctanh = ops.Arcsinh, ops.Arccosh, ops.Arctanh
erf, erfc, gammaln = ops.Erf, ops.Erfc, ops.Gammaln
digamma = psi = ops.Digamma
