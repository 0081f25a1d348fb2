"""The decoding example, on a decoder of one attention layer. tests/models has exported ones."""

import numpy as np
import onnxruntime
import pytest

import jaxonnx
from examples.decode import generate
from tests.support import count_compilations, normal, parse

DECODER = """g (int64[B,T] input_ids, int64[B,S] attention_mask, int64[B,T] position_ids,
    float[B,1,P,8] "past_key_values.0.key", float[B,1,P,8] "past_key_values.0.value")
    => (float[B,T,20] logits, float[B,1,S,8] "present.0.key", float[B,1,S,8] "present.0.value") {
    word = Gather(words, input_ids) place = Gather(places, position_ids) sum = Add(word, place)
    x = Unsqueeze(sum, heads) key = MatMul(x, to_key)
    "present.0.key" = Concat<axis=2>("past_key_values.0.key", key)
    "present.0.value" = Concat<axis=2>("past_key_values.0.value", x)
    keys = Transpose<perm=[0,1,3,2]>("present.0.key") scores = MatMul(x, keys)
    flags = Cast<to=9>(attention_mask) mask = Unsqueeze(flags, middle) masked = Where(mask, scores, low)
    shares = Softmax(masked) mixed = MatMul(shares, "present.0.value") y = Squeeze(mixed, heads)
    logits = MatMul(y, to_words) }"""
WEIGHTS = {"words": normal(20, 8), "places": normal(16, 8), "to_key": normal(8, 8) / 4}
WEIGHTS |= {"to_words": normal(8, 20), "heads": [1], "middle": [1, 2], "low": np.float32(-1e30)}


def generate_with_a_growing_cache(session, prompt, length):
    """The usual loop in ONNX Runtime: the whole prompt first, then a token at a time."""
    pasts = [x for x in session.get_inputs() if x.name.startswith("past")]
    cache = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}
    names = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    tokens, seen = list(prompt), 0
    while len(tokens) < length:
        feeds = {"input_ids": np.int64([tokens[seen:]]), "position_ids": np.arange(seen, len(tokens))[None]}
        feeds["attention_mask"] = np.ones((1, len(tokens)), np.int64)
        logits, *present = session.run(names, feeds | cache)
        cache, seen = dict(zip(cache, present)), len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def test_the_tokens_equal_onnxruntime_s_and_other_prompts_compile_nothing():
    proto = parse(DECODER, **WEIGHTS)
    model, session = jaxonnx.load(proto), onnxruntime.InferenceSession(proto.SerializeToString())
    generate(model, np.int32([[1, 2, 3], [4, 5, 6]]), 16)
    with count_compilations() as compilations:
        tokens = generate(model, np.int32([[7, 0, 11], [3, -1, -1]]), 16).tolist()
    assert tokens == [generate_with_a_growing_cache(session, prompt, 16) for prompt in ([7, 0, 11], [3])]
    assert len(set(tokens[1])) > 3 and compilations == []


def test_a_decoder_that_counts_positions_itself_is_refused():
    model = jaxonnx.load(parse(DECODER.replace("position_ids", "other"), **WEIGHTS))
    with pytest.raises(ValueError, match="position_ids"):
        generate(model, np.int32([[1]]), 4)
