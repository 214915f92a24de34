"""The pieces of one call of a step, whose loss scale applies only within each, so that hooks see true gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ampc import _torch_private
from ampc._distributed.fsdp import ShardedModel
from ampc._lazy.piece import Gradients, Piece
from ampc._lazy.pieces import PieceRun, Pieces
from ampc._native.runtime import Program
from ampc._region.probing import Round, norm_of
from ampc._region.watch import Call


def _are_finite(outputs: Sequence[Tensor]) -> Tensor:
    """It makes no tensor of an output's size, and does not wait for the device."""
    extremes = [end.float() for x in outputs if x.is_floating_point() and x.numel() for end in x.detach().aminmax()]
    return torch.stack(extremes).isfinite().all() if extremes else torch.tensor(True)


class ScaledRun(PieceRun):
    def __init__(
        self,
        pieces: Pieces,
        probes: Round,
        seed: Callable[[int], Tensor],
        scale: Callable[[], float],
        fsdp: ShardedModel | None = None,
    ) -> None:
        super().__init__(pieces, probes.number, seed)
        self.probes = probes
        self.scale = functools.cache(scale)
        # Whether the backward pass of the whole loss is running, and not one that the user's code began.
        self.is_final = False
        self._done: list[Piece] = []
        # FSDP frees a piece's weights. So this has the modules that hold them, and whether its outputs were finite.
        self._fsdp, self._fleeting = fsdp, dict[Piece, tuple[tuple[str, ...], Tensor]]()
        # For each piece of that pass in turn, what it was given and the norm of what it gave, both scaled.
        self._backward_passes: list[tuple[Call, Gradients, Tensor]] = []

    def round_of(self, program: Program, has_gradients: bool) -> Round:
        return self.probes

    def note_piece(self, piece: Piece, outputs: Sequence[Tensor]) -> None:
        piece.is_examined_later = True
        self._done.append(piece)
        if self._fsdp:
            self._fleeting[piece] = self._fsdp.gathered, _are_finite(outputs)

    def weights_of(self, call: Call | None) -> tuple[str, ...]:
        """The modules of FSDP's that a replay of it needs."""
        return next(
            (
                paths
                for piece, (paths, _) in self._fleeting.items()
                if piece.call.inputs is getattr(call, "inputs", None)
            ),
            (),
        )

    def backward(self, call: Call, kept: list[Any], gradients: Gradients, is_last: bool) -> Gradients:
        scale = self.scale() if self.is_final else 1
        given = [gradient if gradient is None or scale == 1 else gradient * scale for gradient in gradients]
        if self.is_final:
            found = call.backward(kept, given, self.pieces.settings.is_at_floor(scale), is_last)
        else:
            found = call.passes.backward(kept, given)
        if self.is_final and (self.pieces.is_watched or scale != 1):
            self._backward_passes.append((call, given, norm_of(found)))
        if scale != 1 and (present := [gradient for gradient in found if gradient is not None]):
            _torch_private.tensors.multiply_each(present, 1 / scale)
        return found

    def overflowed_piece(self) -> tuple[Call, Gradients] | None:
        """The first backward pass that turned finite gradients into others, with what it was given."""
        for call, given, norm in self._backward_passes:
            if not norm.isfinite() and norm_of(given).isfinite():
                return call, given
        return None

    def nonfinite_piece(self) -> Call | None:
        """The first forward pass whose outputs were not finite. It may run the passes again."""
        for piece in self._done:
            if not (self._fleeting[piece][1] if self._fsdp else _are_finite(piece.call.outputs())):
                return piece.call
        return None

    def finish(self) -> None:
        """Frees what the backward passes needed."""
        for piece in self._done:
            piece.finish()
        self._done.clear()
        self._fleeting.clear()
        self._backward_passes.clear()
