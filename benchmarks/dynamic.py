"""Work whose shapes would change from call to call: a detector's selections, and decoding."""

import jax
import numpy as np
import onnxruntime

import jaxonnx
from benchmarks.harness import ORT, THREADS, US, Compiled, Row, ort_runner
from examples.decode import generate
from tests.models.decoders import DECODERS, decoder_path
from tests.support import node_model
from tests.test_decoding import generate_with_a_growing_cache

BOXES, CLASSES, OBJECTS = 8400, 80, 30


def _scenes():
    """Boxes anywhere with even scores; and boxes round a few objects, of which a tenth score in one class."""
    rng = np.random.default_rng(0)

    def boxes(centres, sizes):
        return np.float32([np.concatenate([centres - sizes / 2, centres + sizes / 2], 1)])

    anywhere = boxes(rng.uniform(0, 640, (BOXES, 2)), rng.uniform(10, 100, (BOXES, 2)))
    even = np.float32(rng.random((1, CLASSES, BOXES)))
    owner, seen = rng.integers(0, OBJECTS, BOXES), np.flatnonzero(rng.random(BOXES) < 0.1)
    crowded = boxes(
        rng.uniform(0, 640, (OBJECTS, 2))[owner] + rng.normal(0, 4, (BOXES, 2)),
        rng.uniform(40, 200, (OBJECTS, 2))[owner] * rng.uniform(0.9, 1.1, (BOXES, 2)),
    )
    peaked = even**8 / 500
    peaked[0, rng.integers(0, 5, OBJECTS)[owner[seen]], seen] = rng.random(seen.size)
    yield (
        "scattered",
        anywhere,
        even,
        [(0, 10), (0.25, 100), (0.5, 300), (0.9, 100), (0.98, 10), (0.995, 100)],
    )
    yield "30 objects", crowded, peaked, [(0.001, 300), (0.25, 100), (0.9, 100)]


def suppression():
    for scene, boxes, scores, settings in _scenes():
        inputs = jax.device_put((boxes, scores))
        for least, most in settings:
            limits = [np.int64([most]), np.float32([0.5]), np.float32([least])]
            proto, feeds = node_model("NonMaxSuppression", [boxes, scores, *limits], stored=(2, 3, 4))
            model = jaxonnx.load(proto)
            contenders = {US: lambda m=model, x=inputs: [m(*x)], ORT: ort_runner(proto, feeds)}
            label = f"{scene}, scores above {least}, {most} a class"
            yield Row("NonMaxSuppression", label, contenders, 0, boxes.nbytes + scores.nbytes)


def decoding():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name in DECODERS:
        path = decoder_path(name)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        contenders = {
            US: Compiled(
                lambda model, prompt: [generate(model, prompt, 33)[0]], jaxonnx.load(path), np.int32([[464]])
            ),
            ORT: lambda session=session: [np.array(generate_with_a_growing_cache(session, [464], 33))],
        }
        yield Row("Decoding", f"{name}, 32 tokens", contenders, 0)
