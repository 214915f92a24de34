"""Measures how far two passes are apart, and judges that."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

AUTOCAST = "autocast"
FP32_TOLERANCE, MIXED_TOLERANCE, FP8_TOLERANCE = 1e-4, 3e-2, 0.35
# Two runs that round equally often still differ in their errors.
_TIMES_PYTORCHS = 2
# A parameter with less than this share of the gradient's norm holds only rounding noise, as a key's bias does.
_NOISE = 1e-6
_NOISE_OF_MEANS = 1e-2
_ROWS_SHOWN = 8


@dataclass(frozen=True)
class Values:
    """What a pass computed. The tensors go by the names of their parameters and buffers."""

    loss: float
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]

    @property
    def has_finite_gradients(self) -> bool:
        return math.isfinite(norm(self.gradients.values()))


@dataclass(frozen=True)
class Errors:
    """The relative L2 errors of one pass."""

    loss: float = 0
    gradient: float = 0
    parameters: dict[str, float] = field(default_factory=dict)
    buffers: dict[str, float] = field(default_factory=dict)
    # Each parameter's distance over the whole gradient's norm.
    shares: dict[str, float] = field(default_factory=dict)

    @property
    def largest(self) -> float:
        return max(self.loss, self.gradient, *self.buffers.values(), key=_severity)


def norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(_in_double(tensor))) for tensor in tensors))


def _in_double(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64))


def _severity(error: float) -> float:
    return math.inf if math.isnan(error) else error


def _ratio(error: float, size: float) -> float:
    return error / size if size and error else error


def _distance(found: Tensor, expected: Tensor) -> float:
    difference = _in_double(found) - _in_double(expected)
    is_same = found == expected
    if expected.dtype in (torch.float16, torch.bfloat16):
        # Values that agree in f32 may be stored as neighbours.
        is_same |= difference.abs() <= torch.finfo(expected.dtype).eps * _in_double(expected).abs()
    return norm([torch.where(is_same, 0, difference)])


def _loss_error(found: float, expected: Values, tensors: Mapping[str, Tensor]) -> float:
    if found == expected.loss or (math.isnan(found) and math.isnan(expected.loss)):
        return 0
    # Terms of either sign may cancel, as in a critic's loss. Their rounding does not, and moves the loss as that of the
    # weights would.
    reach = norm(x * tensors[name] for name, x in expected.gradients.items() if x.shape == tensors[name].shape)
    return _ratio(abs(found - expected.loss), max(abs(expected.loss), reach))


def errors_of(found: Values, expected: Values, tensors: Mapping[str, Tensor]) -> Errors:
    """`tensors` has the parameters and the buffers as they were before either pass."""
    whole, zero = norm(expected.gradients.values()), torch.zeros((), device="cpu")
    shares, parameters, buffers = {}, {}, {}
    for name in found.gradients | expected.gradients:
        gradient = expected.gradients.get(name, zero)
        distance, size = _distance(found.gradients.get(name, zero), gradient), norm([gradient])
        shares[name] = _ratio(distance, whole)
        parameters[name] = _ratio(distance, size if size > _NOISE * whole else whole)
    for name, buffer in expected.buffers.items():
        size = norm([buffer])
        if name.endswith("running_mean"):
            # A true mean of zero holds only rounding, which is in proportion to the deviation.
            variance = expected.buffers.get(name.removesuffix("mean") + "var", zero)
            size = max(size, _NOISE_OF_MEANS * norm([variance.sqrt()]))
        buffers[name] = _ratio(_distance(found.buffers.get(name, tensors.get(name, buffer)), buffer), size)
    return Errors(_loss_error(found.loss, expected, tensors), math.hypot(*shares.values()), parameters, buffers, shares)


@dataclass(frozen=True)
class Finding:
    """One error, with PyTorch's own in the same quantity and the most that is allowed."""

    subject: str
    error: float
    theirs: float | None
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.error <= self.tolerance

    @property
    def severity(self) -> float:
        return _severity(self.error / self.tolerance)


@dataclass(frozen=True)
class Judgement:
    """A step's errors, beside those of a pass in which PyTorch rounds."""

    errors: Errors
    least_tolerance: float
    theirs: Errors | None = None
    # What that pass is called, and why it was run or why there is none.
    rival: str = ""
    note: str = ""

    def _finding(self, subject: str, error: float, theirs: float | None) -> Finding:
        excused = _TIMES_PYTORCHS * theirs if theirs is not None and math.isfinite(theirs) else 0
        return Finding(subject, error, theirs, max(self.least_tolerance, excused))

    @property
    def is_lenient(self) -> bool:
        """Whether it holds only because PyTorch errs too."""
        return self.errors.largest > self.least_tolerance and all(each.holds for each in self.findings)

    @property
    def findings(self) -> list[Finding]:
        """For the loss, the gradient, and the buffer that is nearest to failing."""
        ours, theirs = self.errors, self.theirs
        buffers = [
            self._finding(f"buffer {name}", error, theirs.buffers.get(name) if theirs else None)
            for name, error in ours.buffers.items()
        ]
        found = [
            self._finding("loss", ours.loss, theirs.loss if theirs else None),
            self._finding("gradient", ours.gradient, theirs.gradient if theirs else None),
            *sorted(buffers, key=lambda each: each.severity)[-1:],
        ]
        if theirs and self.rival == AUTOCAST and ours.gradient > self.least_tolerance:
            # The noise of one layer must not excuse a fault in another.
            excesses = (max(x - _TIMES_PYTORCHS * theirs.shares.get(name, 0), 0) for name, x in ours.shares.items())
            subject = "gradient, counting only what exceeds twice autocast's error in each parameter"
            found.append(Finding(subject, math.hypot(*excesses), None, self.least_tolerance))
        return found


def _columns(*numbers: float | None) -> str:
    return "".join(f"{'' if number is None else format(number, '.2e'):>10}" for number in numbers)


@dataclass(frozen=True, repr=False)
class CheckReport:
    """How far a step is from eager fp32. Each error is a relative L2 error.

    The report is true if the loss, the whole gradient and every buffer are within 1e-4 at O0 and 3% at other levels,
    or else within twice PyTorch's own error on the batch. `tolerance` is what that comes to for the gradient. A step
    with FP8 may be 35% off, if the same step holds at O0.
    """

    loss: float
    eager_loss: float
    gradient_error: float
    parameter_errors: dict[str, float]
    buffer_errors: dict[str, float]
    scale: float
    tolerance: float
    # A step notices every change, so this is empty.
    stale: tuple[str, ...] = ()
    # Of the whole gradient. None at O0, and if autocast fails on this batch.
    autocast_error: float | None = None
    _findings: tuple[Finding, ...] = ()
    _judgement: Judgement = field(default_factory=lambda: Judgement(Errors(), 0))

    @staticmethod
    def of(found: Values, exact: Values, scale: float, judgement: Judgement, at_o0: Judgement | None) -> "CheckReport":
        errors, theirs, findings = judgement.errors, judgement.theirs, judgement.findings
        if at_o0 is not None:
            worst = max(at_o0.findings, key=lambda each: each.severity)
            findings.append(Finding(f"the same step at O0: {worst.subject}", worst.error, None, worst.tolerance))
        autocast_error = theirs.gradient if theirs and judgement.rival == AUTOCAST else None
        measures = errors.gradient, errors.parameters, errors.buffers, scale, findings[1].tolerance
        return CheckReport(found.loss, exact.loss, *measures, (), autocast_error, tuple(findings), judgement)

    def __bool__(self) -> bool:
        return all(finding.holds for finding in self._findings)

    def __repr__(self) -> str:
        judgement, theirs = self._judgement, self._judgement.theirs or Errors()
        how = ", as nearly as PyTorch's own rounding does on this batch" if self and judgement.is_lenient else ""
        lines = [
            f"The step {'matches' if self else 'DIFFERS from'} eager fp32{how}.",
            *judgement.note.splitlines(),
            f"Its loss is {self.loss:.6g} against {self.eager_loss:.6g}, at scale {self.scale:g}. Relative errors:",
            f"{'ampc':>10}{judgement.rival:>10}{'allowed':>10}",
            *(
                f"{_columns(x.error, x.theirs, x.tolerance)}  {x.subject}{'' if x.holds else '  <- too large'}"
                for x in self._findings
            ),
        ]
        kinds = ("gradients", self.parameter_errors, theirs.parameters), ("buffers", self.buffer_errors, theirs.buffers)
        for kind, errors, others in kinds:
            worst = sorted(errors, key=lambda name: -_severity(errors[name]))[:_ROWS_SHOWN]
            if worst:
                lines.append(f"The {kind} with the largest errors, of {len(errors)}:")
                lines += [f"{_columns(errors[name], others.get(name), None)}  {name}" for name in worst]
        return "\n".join(lines)
