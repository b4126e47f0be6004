"""OpenVINO's side of `openvino_peer`. It runs in an environment of its own.

For each line that names a precision, it runs the MLP, saves the output and prints the CPU time.
"""

import functools
import sys
import time

import numpy as np

# Without this, importing openvino reports its use over the network.
sys.modules["openvino_telemetry"] = None
import openvino as ov  # noqa: E402
import openvino.opset13 as op  # noqa: E402

folder = sys.argv[1]
given = dict(np.load(f"{folder}/input.npz"))


def in_int8(weight):
    """With a scale for each row, in the form that NNCF writes."""
    scales = np.abs(weight).max(1, keepdims=True) / 127
    values = op.constant(np.round(weight / scales).astype(np.int8))
    return op.multiply(op.convert(values, np.float32), op.constant(scales))


def calibrated(x, sample):
    """One fixed range for the whole tensor. It is the best case: taken from this very input."""
    limits = [op.constant(np.float32(limit)) for limit in (sample.min(), sample.max())]
    return op.fake_quantize(x, *limits, *limits, 256)


def build(way):
    normed = op.parameter(given["normed"].shape, np.float32)
    weight = op.constant if way == "bfloat16" else in_int8
    x = calibrated(normed, given["normed"]) if way == "int8, calibrated" else normed
    gate, up = (op.matmul(x, weight(given[name]), False, True) for name in ("gate", "up"))
    hidden = op.multiply(op.gelu(gate, "tanh"), up)
    if way == "int8, calibrated":
        sample = compiled(hidden, normed, "bfloat16")(given["normed"])[0]
        hidden = calibrated(hidden, sample)
    return compiled(op.matmul(hidden, weight(given["down"]), False, True), normed, way)


def compiled(output, parameter, way):
    options = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    options["INFERENCE_PRECISION_HINT"] = "f32" if way == "int8, dynamic" else "bf16"
    if way == "int8, dynamic":  # which it does only from float32
        options["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 128
    return ov.compile_model(ov.Model([output], [parameter]), "CPU", options)


models = functools.cache(build)
for line in sys.stdin:
    model = models(line.strip())
    started = time.process_time()
    output = model(given["normed"], share_outputs=True)[0]
    seconds = time.process_time() - started
    np.save(f"{folder}/output.npy", output)
    print(seconds, flush=True)
