"""An int8 convolution in oneDNN, with its weights packed beforehand."""

from collections.abc import Callable, Mapping

import numpy as np
import torch


def in_onednn(
    layer: Mapping[str, np.ndarray], x: np.ndarray, threads: int, *, stride: int, padding: int, groups: int
) -> Callable[[], np.ndarray]:
    """The tensors are those of `conv2d_w8a8`. oneDNN reads and writes them with their channels last, as they lie."""
    torch.set_num_threads(threads)
    operations, w_scale = torch.ops.onednn, torch.from_numpy(layer["w_scale"])
    image, filters = (torch.from_numpy(np.moveaxis(array, -1, 1)) for array in (x, layer["w"]))
    x_grid = layer["x_scale"].item(), layer["x_zero_point"].item()
    window = [stride] * 2, [padding] * 2, [1, 1], groups
    w = operations.qconv_prepack(filters.contiguous(), w_scale, *x_grid, *window, image.shape)
    real_bias = torch.from_numpy(layer["bias"].astype(np.float32) * layer["w_scale"] * layer["x_scale"])
    w_side = w, w_scale, torch.zeros_like(w_scale, dtype=torch.int64)
    y_side = layer["y_scale"].item(), layer["y_zero_point"].item(), None
    arguments: tuple = (image, *x_grid, *w_side, real_bias, *window, *y_side, "none", [], "")
    convolve = operations.qconv_pointwise
    return lambda: convolve(*arguments).numpy().transpose(0, 2, 3, 1)
