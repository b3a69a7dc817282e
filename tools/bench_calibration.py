"""Measures what calibration gains on one layer, beside plain GPTQ, and how long it takes.

python tools/bench_calibration.py [FORMAT...] [--layer FILE.npz]

The file has `w` [N, K], and x.T @ x of calibration and of held-out inputs as `hessian` and `held_out`. Without one, the
weights are Gaussian, and the inputs have a power-law spectrum and columns of different sizes.
"""

import argparse
import time

import numpy as np

import kgen
from kgen.runtime.quantizer.hessian import DAMPING

N, K, TOKENS = 576, 1536, 8192


def drawn_layer() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((K, K)) * np.arange(1, K + 1)[:, None] ** -0.5 * np.exp(0.5 * rng.standard_normal(K))
    x, held_out = (rng.standard_normal((count, K), np.float32) @ mixing.astype(np.float32) for count in (TOKENS, K))
    w = 0.05 * rng.standard_normal((N, K), np.float32)
    return {"w": w, "hessian": x.T @ x, "held_out": held_out.T @ held_out}


def gptq_q4_0(w: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """With act-order, and with the damping and the weighted search for scales that kgen has."""
    fmt, order = kgen.load_format("q4_0"), np.argsort(-hessian.diagonal())
    scales = np.repeat(fmt.unpack(fmt.quantize(w, importance=hessian.diagonal()))["d"], fmt.weights, axis=1).T[order]
    damped = hessian[np.ix_(order, order)].astype(float)
    damped += np.diag(DAMPING * (damped.diagonal() + damped.diagonal().mean() / 5))
    factor = np.linalg.cholesky(np.linalg.inv(damped)).astype(np.float32)
    values, errors = w.T[order].astype(np.float32), np.zeros(w.shape[::-1], np.float32)
    for column, scale in enumerate(scales):
        wanted = values[column] - factor[column, :column] @ errors[:column]
        values[column] = np.rint(wanted / scale).clip(-8, 7) * scale
        errors[column] = (wanted - values[column]) / factor[column, column]
    return values[np.argsort(order)].T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", default=["q4_0", "iq4_nl", "q4_k", "q2_k"])
    parser.add_argument("--layer")
    options = parser.parse_args()
    layer = dict(np.load(options.layer)) if options.layer else drawn_layer()
    w, hessian = layer["w"], layer["hessian"]

    def error(values: np.ndarray) -> float:
        return float(((values - w) @ layer["held_out"] * (values - w)).sum())

    print("| Format | With importance | With the Hessian | GPTQ | Million weights a second |\n|---|---|---|---|---|")
    for name in options.formats:
        fmt = kgen.load_format(name)
        plain, weighted = (error(fmt.dequantize(fmt.quantize(w, importance=i))) for i in (None, hessian.diagonal()))
        start = time.perf_counter()
        blocks = fmt.quantize(w, hessian=hessian)
        speed = w.size / (time.perf_counter() - start) / 1e6
        peer = f"{error(gptq_q4_0(w, hessian)) / plain:.2f}" if name == "q4_0" else ""
        fed_back = error(fmt.dequantize(blocks))
        print(f"| `{name}` | {weighted / plain:.2f} | {fed_back / plain:.2f} | {peer} | {speed:.1f} |")


if __name__ == "__main__":
    main()
