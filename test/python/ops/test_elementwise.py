"""The value and gradient of each elementwise op."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from support import Weights, assert_identical, check_function, compiled_gradients, eager_gradients, sgd_step


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


ANY_NUMBER = {
    **named(torch, "neg abs sign sin cos tanh erf sigmoid floor ceil trunc round"),
    **named(F, "relu relu6 elu selu celu gelu silu mish softplus softsign"),
    **named(F, "leaky_relu hardtanh hardswish hardsigmoid logsigmoid tanhshrink"),
    **named(torch, "square frac nan_to_num isnan isinf isfinite"),
    "sinc": lambda x: (torch.sinc(x), torch.sinc(x * 1e-3)),
    "hardshrink": F.hardshrink,
    "softshrink": F.softshrink,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus_beta": lambda x: F.softplus(x, beta=2.0, threshold=5.0),
    "threshold": lambda x: F.threshold(x, 0.5, -2.0),
    "clamp": lambda x: (x.clamp(-1, 1), x.clamp(min=0), x.clamp(max=0.5), x.clamp(1, 1), x.clamp(1, -1)),
    "integer_powers": lambda x: (x**0, x**1, x**2, x**3.0),
    "scalars": lambda x: (x + 2, 2 - x, x * 0.3, x / 7, torch.add(x, x, alpha=3)),
    "where": lambda x: torch.where(x > 0, x, 0.25),
    "masked_fill": lambda x: x.masked_fill(x <= 0, -3),
}
MODERATE = {
    **named(torch, "exp exp2 expm1 sinh cosh"),
    "power_of_number": lambda x: 2.5**x,
    "small_range": lambda x: (torch.tan(x / 4), torch.atanh(x / 8)),
    "round_decimals": lambda x: (x.round(decimals=1), (x * 100).round(decimals=-1)),
    "remainders": lambda x: (x % 0.75, torch.fmod(x, 0.75), x.detach() // 0.75),
}
POSITIVE = {
    **named(torch, "sqrt rsqrt log log2 log10 log1p reciprocal"),
    "powers": lambda x: (x**0.5, x**-0.5, x**-1, x**-2, x**1.7, x**5, 3 / x),
    "logit": lambda x: torch.logit(x / (1 + x)),
}
BINARY = {
    **named(torch, "add sub mul maximum minimum max min logaddexp"),
    "div": lambda a, b: a / (b.abs() + 1),
    "pow": lambda a, b: (a.abs() + 0.5) ** b,
    "comparisons": lambda a, b: (a == b, a != b, a < b, a <= b, a > b, a >= b),
    "clamp": lambda a, b: torch.clamp(a, b + 0.25, b + 1.25),
    "clamp_ties": lambda a, b: (a.clamp(min=b), a.clamp_max(b), a.clamp(b, b.flip(0)), a.clamp(b, b * 1)),
    "fmax": lambda a, b: (a.fmax(b), a.fmin(b), a.fmax(torch.where(b > 1, torch.nan, b))),
    "atan2": lambda a, b: (a.atan2(b), (-a).atan2(-b)),
    "remainders": lambda a, b: (a % (b + 0.25), a.fmod(b + 0.25), 3 % (b.detach() + 0.25)),
    "xlogy_at_zero": lambda a, b: (torch.xlogy(a, b.abs() + 0.5), torch.special.xlog1py(a, b.abs())),
    "lerp": lambda a, b: torch.lerp(a, b, 0.3),
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=0.5),
    "xlogy": lambda a, b: torch.xlogy(a.abs() + 1, b.abs() + 1),
    "prelu": lambda a, b: F.prelu(a, b.flatten()[:1]),
    "glu": lambda a, b: F.glu((a * b)[..., 1:]),
}
INTEGER = {
    "arithmetic": lambda a, b: (a + b, a - b, a * b, -a, a.abs(), a.sign(), a**2, a.clamp(-2, 3), torch.maximum(a, b)),
    "division": lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b, a // -3, a % 3),
    "bits": lambda a, b: (a & b, a | b, a ^ b, ~a, a << 2, a >> 1),
    "logic": lambda a, b: ((a > 0) & (b > 0), (a > 0) + (b > 0), (a > 0) * (b > 0), ~(a > b), a.logical_xor(b > 0)),
    "conversions": lambda a, b: (a.float(), a.bool(), a.int() + b, (a * 0.7).long(), (a > 0).float(), (a > 0).int()),
    "narrow_types": lambda a, b: (a.to(torch.uint8), a.to(torch.int8) * 50, a.short() * 9000),
    "beyond_32_bits": lambda a, b: (a * 2**40 + b, a < 2**35),
}

KINKS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 3.0, -3.0, 6.0, 2.5, 1.5]
SPECIAL = [torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e30, -1e30, 1e-30, 89.0, -104.0, -1.0]


@pytest.mark.parametrize("name", ANY_NUMBER)
def test_at_kinks_and_far_out(name, device):
    x = torch.cat([torch.tensor([*KINKS, 25.0, -25.0, 100.0, -100.0]), torch.randn(54) * 2])
    check_function(ANY_NUMBER[name], [x.reshape(3, 23)], device)


@pytest.mark.parametrize("name", MODERATE)
def test_moderate_inputs(name, device):
    check_function(MODERATE[name], [torch.randn(3, 23)], device)


@pytest.mark.parametrize("name", POSITIVE)
def test_positive_inputs(name, device):
    check_function(POSITIVE[name], [torch.rand(3, 23) * 4 + 0.1], device)


@pytest.mark.parametrize("name", BINARY)
def test_broadcasting_with_ties(name, device):
    check_function(BINARY[name], [torch.randint(-4, 5, shape) / 2 for shape in ((3, 1, 7), (5, 7))], device)


@pytest.mark.parametrize("name", INTEGER)
def test_integers(name, device):
    divisors = torch.tensor([-5, -2, -1, 1, 2, 3, 7])
    check_function(INTEGER[name], [torch.randint(-9, 10, (5, 7)), divisors], device)


def test_special_values(device):
    names = "neg abs exp expm1 log log1p sqrt rsqrt tanh erf sigmoid relu reciprocal floor round isnan isinf nan_to_num"
    functions = named(torch, names)
    functions |= named(F, "hardtanh softplus elu logsigmoid leaky_relu") | {"clamp": ANY_NUMBER["clamp"]}
    functions |= {name: lambda x, name=name: BINARY[name](x, x[:, None]) for name in ("maximum", "comparisons", "add")}

    def apply_all(x):
        return {name: function(x) for name, function in functions.items()}

    x = torch.tensor(SPECIAL, device=device)
    result = sgd_step(
        lambda m, x: (m.w[0].sum(), apply_all(x)), Weights(torch.ones((), device=device)), opt_level="O0"
    )(x)
    torch.testing.assert_close(result.extras, apply_all(x), equal_nan=True)
    assert not result.skipped


def results_of(function, *batch):
    """`function` is given tensors that depend on a parameter, so that ampc computes it."""

    def loss_fn(model, *batch):
        return model.w[0].sum(), function(*(x * model.w[0].detach() for x in batch))

    return sgd_step(loss_fn, Weights(torch.ones((), device=batch[0].device)), opt_level="O0")(*batch).extras


def test_exact_gelu_against_fp64(device):
    def loss_fn(model):
        y = F.gelu(model.w[0])
        return y.sum(), y

    small = torch.logspace(-20, 0, 400)
    x = torch.cat([torch.linspace(-9, 9, 20001), small, -small, torch.tensor([-1e15, -50, 50, 1e15])]).to(device)
    result, found = compiled_gradients(loss_fn, Weights(x), (), opt_level="O0")
    (_, exact), expected = eager_gradients(loss_fn, Weights(x.double()), ())
    assert ((result.extras - exact).abs() <= 2e-7 * x.abs()).all()
    assert (found["w.0"] - expected["w.0"]).abs().max() < 3e-7
    assert result.extras[-4:].tolist() == x[-4:].relu().tolist()

    x = torch.tensor([-torch.inf, -3e38, 3e38, torch.inf, torch.nan], device=device)
    torch.testing.assert_close(results_of(lambda x: 1 + x.erf(), x), 1 + x.erf(), rtol=0, atol=0, equal_nan=True)


def test_float_quotients_and_remainders_are_exact(device):
    def divide(a, b):
        return a % b, a.fmod(b), a // b, a.div(b, rounding_mode="trunc"), a % 0.1, a // 0.1, 7.0 % b

    spread = torch.randn(40) * 10.0 ** torch.randint(-15, 16, (40,))
    a = torch.cat([torch.tensor([*KINKS, *SPECIAL, 0.1, -0.1, 0.3, 2.0, 3e38]), spread])
    # In f64, since PyTorch's own vectorised fmod gives NaN where the quotient overflows an f32.
    exact = a[:, None].double().fmod(a.double()).float()
    found = [x.cpu() for x in results_of(divide, a[:, None].to(device), a.to(device))]
    torch.testing.assert_close(found[1], exact, rtol=0, atol=0, equal_nan=True)
    fits = ((a[:, None] / a).abs() < 1e37) & (a.abs() > 1e-35) | exact.isnan()
    fits &= a[:, None] != 3e38
    for ours, theirs in zip(found, divide(a[:, None], a), strict=True):
        ours, theirs = (x.expand_as(fits)[fits] for x in (ours, theirs))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_logarithms_and_powers_are_exact_at_whole_powers(device):
    twos, tens = torch.arange(-126.0, 128, device=device), torch.arange(-30.0, 31, device=device)
    powers = [(base ** whole.double()).float() for base, whole in ((2, twos), (10, tens))]
    found = results_of(lambda k, x, y: (k.exp2(), x.log2(), y.log10()), twos, *powers)
    assert_identical(found, (powers[0], twos, tens))


def test_angles_and_lengths_at_extremes(device):
    def apply_all(x):
        return x.atan2(x[:, None]), x.hypot(x[:, None].nan_to_num(1, 1, 1)), x.asinh(), x.acosh(), x.log2(), x.exp2()

    x = torch.tensor(SPECIAL, device=device)
    torch.testing.assert_close(results_of(apply_all, x), apply_all(x), equal_nan=True)


@pytest.mark.parametrize("count", [3, 12_000_000, 3 * 2**32])
def test_random_integers_are_uniform(count, device):
    found = results_of(
        lambda x: torch.randint_like(x, 5, count + 5, dtype=torch.long), torch.ones(60_000, device=device)
    )
    found = found.cpu() - 5
    assert 0 <= found.min() <= found.max() < count
    # The second kind of group tells apart those integers that 24 random bits would favour.
    favoured = ((found + 1) * 2**24 // count - found * 2**24 // count > 2**24 // count).double().mean()
    assert favoured == pytest.approx(2**24 % count / count, abs=0.01) or count == 3
    for groups in (found % 3, found * 3 // count):
        assert (groups.bincount() / len(found) - 1 / 3).abs().max() < 0.01


@pytest.mark.parametrize(
    "draw",
    [Tensor.cauchy_, Tensor.log_normal_, lambda x: x.geometric_(0.1), lambda x: torch.native_dropout(x, 0.4, True)[0]],
)
def test_distributions(draw, device):
    x, shares = torch.ones(40_000, device=device), torch.tensor([0.2, 0.5, 0.75], device=device)
    torch.testing.assert_close(results_of(draw, x).quantile(shares), draw(x).quantile(shares), rtol=0.1, atol=0.05)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, generator: torch.rand(x.shape, generator=generator),
        lambda x, generator: torch.randn(x.shape, generator=generator),
        lambda x, generator: torch.randint(9, x.shape, generator=generator),
        lambda x, generator: torch.bernoulli(x.sigmoid(), generator=generator),
        lambda x, generator: x.clone().normal_(generator=generator),
    ],
)
def test_an_explicit_generator_gives_its_own_numbers(draw):
    x = torch.randn(50)
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    step = sgd_step(lambda model: (model.w[0].sum(), draw(model.w[0].detach(), ours)), Weights(x), lr=0.0)
    for _ in range(5):
        assert_identical(step().extras, draw(x, theirs))
    assert_identical(ours.get_state(), theirs.get_state())
