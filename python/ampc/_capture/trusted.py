"""Those of PyTorch's decompositions that may stand in for their op.

PyTorch wrote them to get values right, but the compiler differentiates them too. So each name here needs an entry
in `test/python/ops/test_database.py`, which confirms its value and its gradient, at zeros, ties and edges too.
"""

_GROUPS = (
    "addcdiv addcmul addmv addr linalg_cross vdot trace dist norm renorm nansum aminmax count_nonzero",
    "deg2rad rad2deg frac heaviside isneginf isposinf ldexp lerp logaddexp2 logit nan_to_num special_entr",
    "glu hardshrink softshrink _prelu_kernel _safe_softmax affine_grid_generator max_unpool2d max_unpool3d",
    "huber_loss mse_loss nll_loss_forward nll_loss2d_forward smooth_l1_loss soft_margin_loss",
    "block_diag channel_shuffle diag_embed pixel_shuffle pixel_unshuffle rot90 stack unsafe_split _chunk_cat",
    "index_add index_copy take _unsafe_masked_index _unsafe_masked_index_put_accumulate",
    "alias_copy diagonal_copy expand_copy narrow_copy permute_copy split_with_sizes_copy squeeze_copy t_copy",
    "transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy",
    "_softmax_backward_data native_dropout_backward",
    # These are traced only if their size varies.
    "linspace logspace hann_window tril_indices triu_indices",
)
TRUSTED = frozenset(name for group in _GROUPS for name in group.split())
